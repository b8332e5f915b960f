"""Display labels for buckets: a level, a range of numbers or dates, a token, or a pair of these."""

import calendar
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from crossframe.parsing.dates import SECONDS_PER_DAY, DatePart
from crossframe.parsing.levels import format_level
from crossframe.plan.bases import AnyBasisKey, LevelBasis, PairBasis
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, Ints, safe_divide

MISSING_LABEL, POOLED_LABEL = "(missing)", "(rare levels)"


@dataclass(frozen=True)
class BucketLabels:
    """The label `texts` of some buckets, and their `bounds` by name: `low`, `high` and `center` for ranges."""

    texts: list[str]
    bounds: dict[str, Floats] = field(default_factory=dict)


def make_basis_labels(context: FitContext, key: AnyBasisKey, buckets: Ints) -> BucketLabels:
    match basis := context.get_basis(key):
        case PairBasis():
            is_pooled = buckets == basis.size - 1
            left_buckets, right_buckets = np.divmod(basis.keys.take(buckets, mode="clip"), basis.width)
            left_texts = make_basis_labels(context, basis.left, left_buckets).texts
            right_texts = make_basis_labels(context, basis.right, right_buckets).texts
            pairs = zip(left_texts, right_texts, is_pooled, strict=True)
            return BucketLabels([POOLED_LABEL if pooled else f"{left} & {right}" for left, right, pooled in pairs])
        case LevelBasis():
            pooled_bucket = basis.size - 1
            values = basis.levels.take(pa.array(buckets, mask=buckets == pooled_bucket)).to_pylist()
            if date_part := context.inputs[basis.input].part:
                values = list(map(format_values(sorted({*values} - {None}), date_part).get, values))
            texts = [
                format_level(value) or (POOLED_LABEL if bucket == pooled_bucket else MISSING_LABEL)
                for value, bucket in zip(values, buckets, strict=True)
            ]
            return BucketLabels(texts)
    name = key.inputs[0]
    return make_range_labels(
        context.table.columns.numbers[name], context.index.get_buckets(key), context.inputs[name].part, buckets
    )


def make_token_labels(tokens: list[str], buckets: Ints) -> BucketLabels:
    return BucketLabels([tokens[bucket].strip() for bucket in buckets])


def make_range_labels(numbers: Floats, row_bins: Ints, date_part: DatePart | None, buckets: Ints) -> BucketLabels:
    """Label each of `buckets` with the minimum and maximum of its `numbers`. `row_bins` has each row's bin."""
    low, high = np.full((2, int(row_bins.max()) + 1), [[np.inf], [-np.inf]])
    with np.errstate(invalid="ignore"):
        np.minimum.at(low, row_bins, numbers)
        np.maximum.at(high, row_bins, numbers)
    bounds = np.unique(np.concatenate([low, high]))
    bound_texts = format_values(bounds[np.isfinite(bounds)].tolist(), date_part)
    texts = [
        " to ".join(dict.fromkeys([bound_texts[minimum], bound_texts[maximum]]))
        if minimum in bound_texts
        else MISSING_LABEL
        for minimum, maximum in zip(low.tolist(), high.tolist(), strict=True)
    ]
    means = safe_divide(np.bincount(row_bins, numbers), np.bincount(row_bins))
    return BucketLabels(
        [texts[bucket] for bucket in buckets],
        {"low": low[buckets], "high": high[buckets], "center": means[buckets].clip(low[buckets], high[buckets])},
    )


def format_values(sorted_values: list[float], date_part: DatePart | None) -> dict[float, str]:
    """Map each value to its text. Numbers get the fewest significant digits that distinguish the ranges."""
    if date_part in ("weekday", "month"):
        return {
            value: (calendar.day_name if date_part == "weekday" else calendar.month_name)[int(value)]
            for value in sorted_values
        }
    if date_part == "elapsed":
        omit_time = (
            all(value % SECONDS_PER_DAY == 0 for value in sorted_values)
            or sorted_values[-1] - sorted_values[0] > 100 * SECONDS_PER_DAY
        )
        return {
            value: str(np.datetime64(int(value), "s")).replace("T", " ")[: -9 if omit_time else None]
            for value in sorted_values
        }
    for digits in range(3, 18):
        texts = {value: _format_number(value, digits) for value in sorted_values}
        if all(texts[lower] != texts[upper] for lower, upper in zip(sorted_values, sorted_values[2:], strict=False)):
            break
    return texts


def _format_number(value: float, digits: int) -> str:
    if 10**digits <= abs(value) < 1e15 or (value.is_integer() and abs(value) < 1e15):
        return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value + 0.0:.0f}"
    return f"{value:.{digits}g}"
