"""A design's folds as a cross-validator for the downstream model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossframe.errors import CrossframeError
from crossframe.utils.arrays import Bools, Ints

_MIN_TRAINING_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """A design's folds as a splitter: pass it as `cv` to scikit-learn, or as `folds` to `lightgbm.cv`.

    It preserves the split's grouping, and applies to the cross-frame's rows in their original order. Iterating is
    equivalent to calling `split`.

    Attributes
    ----------
    folds : array of int
        Each row's fold, from 0.
    learns_from : array of bool
        For each fold, the folds to train on. Under a time split those are the earlier ones.
    """

    folds: Ints
    learns_from: Bools

    def __repr__(self) -> str:
        return f"<CrossValidation: {len(self.folds):,} rows, {self.get_n_splits()} splits>"

    def __iter__(self) -> Iterator[tuple[Ints, Ints]]:
        return self.split()

    def __len__(self) -> int:
        return self.get_n_splits()

    def split(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[tuple[Ints, Ints]]:
        """Generate the training and validation indices of each fold.

        Parameters
        ----------
        X, y, groups : optional
            Ignored, except that `X` must have the cross-frame's rows.

        Returns
        -------
        iterator of (array, array)
            Training and validation row indices.
        """
        if X is not None and np.shape(X)[0] != len(self.folds):
            raise CrossframeError(
                f"These folds are for the cross-frame's {len(self.folds):,} rows, but there are {np.shape(X)[0]:,}. "
                "Pass all of its rows, in their original order."
            )
        if not (test_folds := list_test_folds(self.folds, self.learns_from)):
            raise CrossframeError("There are no folds to validate on. Design with an outcome.")
        return (
            (np.flatnonzero(self.learns_from[fold][self.folds]), np.flatnonzero(self.folds == fold))
            for fold in test_folds
        )

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Count the splits.

        Parameters
        ----------
        X, y, groups : optional
            Ignored.

        Returns
        -------
        int
            The number of non-empty folds with enough training rows.
        """
        return len(list_test_folds(self.folds, self.learns_from))


def list_test_folds(folds: Ints, train_fold_mask: Bools) -> list[int]:
    """Skip empty folds, and early time blocks, whose few training rows are not representative of the final model."""
    fold_sizes = np.bincount(folds, minlength=len(train_fold_mask))
    training_sizes = train_fold_mask @ fold_sizes
    is_tested = (fold_sizes > 0) & (training_sizes > _MIN_TRAINING_FRACTION * training_sizes.max())
    return list(map(int, np.flatnonzero(is_tested)))
