"""The training rows that are in memory, with their folds and per-row statistics."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from crossframe.splits.folds import Folds, SplitChoice
from crossframe.stats.sufficient import Sums, Totals
from crossframe.table.encoded import EncodedTable
from crossframe.table.hashing import mix_hash
from crossframe.training.summary import Summary
from crossframe.utils.arrays import Ints, gather_values


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """`summary` covers every training row. `table` and `folds` cover all of them, or a sample."""

    summary: Summary
    table: EncodedTable
    folds: Folds
    split_choice: SplitChoice

    def slice_rows(self, row_slice: slice) -> Self:
        group = None if self.folds.group is None else self.folds.group[row_slice]
        folds = replace(self.folds, fold=self.folds.fold[row_slice], group=group)
        return replace(self, table=self.table.slice_rows(row_slice), folds=folds)

    @cached_property
    def stats(self) -> Sums:
        return Sums.from_rows(self.table.outcome, self.table.weights, False, self.table.exposure)

    @cached_property
    def totals(self) -> Totals:
        if self.table.n_rows == self.summary.n_rows:
            return self.summary.totals
        return Totals.from_rows(self.stats, self.table.outcome, self.folds.fold, self.folds.count)

    @cached_property
    def oof_set_index(self) -> Ints:
        """For each row, the training set that gives its cross-frame values."""
        return gather_values(self.folds.training_sets.oof_set_index.astype(np.int16), self.folds.fold)

    @cached_property
    def prequential_set_index(self) -> Ints:
        """For each row, the training set that gives the values used in significance tests."""
        return gather_values(self.folds.training_sets.prequential_set_index.astype(np.int16), self.folds.fold)

    @cached_property
    def groups(self) -> Ints | None:
        """For each row, its group within its fold, or None unless significance tests must cluster by group."""
        if not self.split_choice.grouped or self.folds.group is None:
            return None
        group: Ints = pd.factorize(mix_hash(self.folds.group.astype(np.uint64)) + self.folds.fold.astype(np.uint64))[0]
        return group
