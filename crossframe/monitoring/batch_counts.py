"""Count the values of a batch in the buckets of a plan's profiles."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.errors import CrossframeError
from crossframe.parsing.levels import Levels, is_date, is_number
from crossframe.plan.bases import BasisKey, LevelBasis, TokenBasis, get_token_basis
from crossframe.plan.spec import PlanSpec, Profile
from crossframe.plan.tokens import find_unknown_texts
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import Input, read_inputs
from crossframe.utils.arrays import Floats, make_stride_slice, take_sorted_sample
from crossframe.utils.parallel import map_parallel

_MAX_TOKENIZED_ROWS = 1_000


@dataclass(frozen=True)
class ColumnCounts:
    """Counts for one column of a batch, which can be summed across partitions.

    `mode_counts` has the row count of each partition's mode. `low_count` and `high_count` values are outside the
    outlier bounds. Of `text_count` sampled texts or tag lists, `unknown_count` consist mostly of unknown words.
    `total` is the sum of the dates.
    """

    n_rows: int
    bucket_counts: Floats
    unseen_counts: dict[str, int] = field(default_factory=dict)
    type_change: str = ""
    low_count: int = 0
    high_count: int = 0
    mode_counts: dict[float | str, int] = field(default_factory=dict)
    text_count: int = 0
    unknown_count: int = 0
    is_absent: bool = False
    total: float = 0.0

    def __add__(self, other: "ColumnCounts") -> "ColumnCounts":
        return ColumnCounts(
            self.n_rows + other.n_rows,
            self.bucket_counts + other.bucket_counts,
            Counter(self.unseen_counts) + Counter(other.unseen_counts),
            self.type_change or other.type_change,
            self.low_count + other.low_count,
            self.high_count + other.high_count,
            Counter(self.mode_counts) + Counter(other.mode_counts),
            self.text_count + other.text_count,
            self.unknown_count + other.unknown_count,
            self.is_absent or other.is_absent,
            self.total + other.total,
        )


def count_batch(plan: PlanSpec, frame: FrameAdapter) -> list[ColumnCounts]:
    inputs = {input_.name: input_ for input_ in plan.inputs}
    return map_parallel(
        lambda profile: count_column(plan, profile, inputs[profile.input], frame), plan.profiles, frame.n_rows
    )


def count_column(plan: PlanSpec, profile: Profile, input_: Input, frame: FrameAdapter) -> ColumnCounts:
    zero_counts = np.zeros(len(profile.shares))
    if input_.column not in frame.labels:
        return ColumnCounts(frame.n_rows, zero_counts, is_absent=True)
    try:
        encoded = read_inputs(frame, [replace(input_, coded=False)])
    except CrossframeError:
        arrow_type = frame.get_column(input_.column).type
        type_name = "numbers" if is_number(arrow_type) else "dates" if is_date(arrow_type) else "text"
        return ColumnCounts(frame.n_rows, zero_counts, type_change=f"was {input_.type}s, now {type_name}")
    if input_.type == "text":
        basis = plan.axes.get(BasisKey("levels", input_.name))
        levels = encoded.levels[input_.name]
        counts = _count_levels(profile, basis if isinstance(basis, LevelBasis) else None, levels)
        token_basis = get_token_basis(plan.axes, input_.name)
        return counts if token_basis is None else _add_token_counts(counts, token_basis, levels)
    numbers = encoded.numbers[input_.name]
    numbers = numbers[~np.isnan(numbers)]
    low, high = profile.outlier_bounds or (-np.inf, np.inf)
    values, value_counts = np.unique(take_sorted_sample(numbers, 4096), return_counts=True)
    return ColumnCounts(
        frame.n_rows,
        zero_counts + np.bincount(np.searchsorted(profile.edges, numbers), minlength=len(zero_counts)),
        total=float(numbers.sum()) if input_.type == "date" else 0.0,
        low_count=int(np.count_nonzero(numbers < low)),
        high_count=int(np.count_nonzero(numbers > high)),
        mode_counts={
            value: int(np.count_nonzero(numbers == value)) for value in values[value_counts.argsort()[-1:]].tolist()
        },
    )


def _add_token_counts(counts: ColumnCounts, basis: TokenBasis, levels: Levels) -> ColumnCounts:
    texts = sample_texts(levels)
    if not texts:
        return counts
    mode = Counter(texts).most_common(1)[0][0]
    mode_count = np.count_nonzero(levels.codes == levels.dictionary.index(mode).as_py())
    unknown_count = sum(find_unknown_texts(texts, basis))
    return replace(counts, mode_counts={mode: int(mode_count)}, text_count=len(texts), unknown_count=unknown_count)


def sample_texts(levels: Levels) -> list[str]:
    codes = levels.codes[make_stride_slice(len(levels.codes), _MAX_TOKENIZED_ROWS)]
    texts: list[str] = levels.dictionary.take(codes).drop_null().to_pylist()
    return texts


def _count_levels(profile: Profile, basis: LevelBasis | None, levels: Levels) -> ColumnCounts:
    common_basis = LevelBasis(profile.input, pa.array(profile.common, pa.large_string()))
    is_valid = np.asarray(levels.dictionary.is_valid())
    level_counts = np.bincount(levels.codes, minlength=len(levels.dictionary)) * is_valid
    texts, is_unseen = levels.dictionary, np.full(len(level_counts), not profile.rows)
    if basis is not None:  # Resolve aliases to the plan's levels.
        buckets = basis.get_buckets(texts)
        is_known = buckets < basis.size - 1
        texts = pc.if_else(is_known, basis.levels.take(pa.array(buckets, mask=~is_known)), texts)
        is_unseen = is_unseen | ~is_known
    bucket_counts = np.bincount(common_basis.get_buckets(texts), level_counts, common_basis.size).astype(np.float64)
    is_unseen &= level_counts > 0
    unseen_counts = dict(zip(texts.filter(is_unseen).to_pylist(), level_counts[is_unseen].tolist(), strict=True))
    type_change = "was always missing, now has values" if bucket_counts.any() and not profile.rows else ""
    return ColumnCounts(len(levels.codes), bucket_counts, unseen_counts, type_change)
