"""The read-only view of the training data that a coder receives."""

from collections.abc import Mapping
from typing import Final

import numpy as np

from crossframe.plan.backends.buckets import BucketIndex, SampleIndex
from crossframe.plan.bases import AnyBasisKey, Basis, BasisKey
from crossframe.settings import FitSettings
from crossframe.splits.folds import Folds, SplitChoice
from crossframe.stats.families import get_family
from crossframe.stats.sufficient import Sums, Totals
from crossframe.table.encoded import EncodedTable
from crossframe.table.inputs import Input
from crossframe.table.schema_inference import TableSpec
from crossframe.training.bases import InputBases, TrainingIndex
from crossframe.training.bucket_sums import BucketSums
from crossframe.training.period_effect import PeriodEffect
from crossframe.training.reference_smoothers import ReferenceSmoothers
from crossframe.training.relevance import RelevanceTests
from crossframe.training.rows import TrainingRows
from crossframe.training.screening import InputScreen
from crossframe.training.summary import Summary
from crossframe.training.term_blocks import TermBlocks
from crossframe.training.text_detection import TextDetector
from crossframe.utils.arrays import Bools, Floats, Ints, make_stride_slice
from crossframe.utils.parallel import MemoCache

_MIN_LEVELS_FOR_SUBSTRINGS = 100
_SEARCH_SAMPLE_ROWS = 80_000
_MIN_SEARCH_SAMPLE_ROWS = 15_000
_MIN_INFORMATIVE_FRACTION = 0.1


class CoderContext:
    """The training data, and the components that derive data from it. No component refers back to the context."""

    def __init__(
        self,
        spec: TableSpec,
        settings: FitSettings,
        rows: TrainingRows,
        screen: InputScreen,
        text_detector: TextDetector,
        input_bases: InputBases,
        input_index: BucketIndex,
    ) -> None:
        self.spec: Final = spec
        self.settings: Final = settings
        self.inputs: Final[Mapping[str, Input]] = {input_.name: input_ for input_ in spec.inputs}
        self.family: Final = get_family(spec.outcome.kind)
        self.summary: Final[Summary] = rows.summary
        self.table: Final[EncodedTable] = rows.table
        self.folds: Final[Folds] = rows.folds
        self.split_choice: Final[SplitChoice] = rows.split_choice
        self.screen: Final = screen
        self.text_detector: Final = text_detector
        self.index: Final[BucketIndex] = TrainingIndex(input_index)
        self.sums: Final = BucketSums(rows, input_bases, self.index)
        key = screen.validator.period_key
        self.period_effect: Final = (
            None if key is None else PeriodEffect(key, screen.validator, rows, self.index, self.family)
        )
        self.relevance: Final = RelevanceTests(rows, self.index, self.family, self.period_effect)
        self.term_blocks: Final = TermBlocks(screen, input_bases, self.index)
        self.reference_smoothers: Final = ReferenceSmoothers(rows, self.index)
        self._rows, self._input_bases = rows, input_bases
        self._subsamples: MemoCache[int, CoderContext] = MemoCache()

    @property
    def row_stats(self) -> Sums:
        return self._rows.stats

    @property
    def row_totals(self) -> Totals:
        return self._rows.totals

    @property
    def groups(self) -> Ints | None:
        return self._rows.groups

    def get_basis(self, key: AnyBasisKey) -> Basis:
        return self.index.get_basis(key)

    def compute_net_outcome(self, training_set: Bools) -> Floats:
        """Return the outcome [target, row], less any period effect of `training_set`."""
        effect = self.period_effect
        return self.table.outcome if effect is None else effect.compute_net_outcome(training_set)

    def get_level_buckets(self, name: str) -> Ints:
        """Return the bucket of each level in the column's own dictionary."""
        return self._input_bases.get_level_buckets(name)

    def has_common_substrings(self, name: str) -> bool:
        """Return whether an input is high-cardinality text whose levels share substrings."""
        return (
            self.inputs[name].type == "text"
            and len(self.screen.get_level_counts(name)) >= _MIN_LEVELS_FOR_SUBSTRINGS
            and self.get_basis(BasisKey("words", name)).size > 0
        )

    def get_search_subsample(self, training_set: Bools | None = None) -> "CoderContext":
        """Return a context on enough rows to select terms, pairs and formulas: `self` if that takes all of them.

        More classes get fewer rows. Rare events need more rows, as estimated from the outcomes of `training_set`.
        """
        sample_size = max(_SEARCH_SAMPLE_ROWS / np.sqrt(len(self.table.outcome) or 1), _MIN_SEARCH_SAMPLE_ROWS)
        if self.table.n_rows < 2 * sample_size:
            return self
        row_slice = make_stride_slice(self.table.n_rows, int(sample_size))
        in_training_set = slice(None) if training_set is None else training_set.take(self.folds.fold[row_slice])
        if not (outcome := self.table.outcome[:, row_slice][:, in_training_set]).size:
            return self
        informative_fraction = self.family.compute_informative_fraction(outcome, outcome.mean(axis=1, keepdims=True))
        step = int(self.table.n_rows * max(informative_fraction, _MIN_INFORMATIVE_FRACTION) / sample_size)
        return self._subsamples.get_or_compute(step, self._build_subsample) if step > 1 else self

    def _build_subsample(self, step: int) -> "CoderContext":
        """Take one row in `step`. The subsample builds its own pair bases, which is slow on all rows."""
        row_slice = slice(None, None, step)
        rows, index = self._rows.slice_rows(row_slice), SampleIndex(self.index, row_slice, self.index.get_basis)
        return CoderContext(self.spec, self.settings, rows, self.screen, self.text_detector, self._input_bases, index)
