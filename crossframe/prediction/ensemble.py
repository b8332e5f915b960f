"""A fitted model apart from its plan: a weighted mean of predictors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from crossframe.prediction.predictors import Predictor
from crossframe.settings import Kind
from crossframe.utils.arrays import Floats, Ints, make_chunk_slices
from crossframe.utils.parallel import map_parallel


@dataclass(frozen=True)
class Part:
    """The mean of the predictors at `indices`. `fold_indices` has one for each validation fold, fitted without it."""

    name: str
    weight: float
    indices: tuple[int, ...]
    fold_indices: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Ensemble:
    """`parts` that index `predictors` of the features `columns`. Predictions are [target, row], per unit of exposure.

    `validation_fold` maps each of the design's folds to a validation fold. `baseline` is the mean training outcome, and
    `summary` has the validation's results as JSON values.
    """

    kind: Kind
    columns: tuple[str, ...]
    predictors: tuple[Predictor, ...]
    parts: tuple[Part, ...]
    validation_fold: Ints
    baseline: Floats
    summary: dict[str, Any]

    def predict(self, x: Floats) -> Floats:
        terms = [(part.weight / len(part.indices), index) for part in self.parts for index in part.indices]
        return self._sum_terms(x, terms)

    def predict_out_of_fold(self, x: Floats, fold: Ints) -> Floats:
        """Predict cross-frame rows, each by the predictors that were fitted without its `fold` of the design."""
        predictions = np.empty((len(self.baseline), len(x)))
        validation_fold = self.validation_fold[fold]
        for index in np.unique(validation_fold).tolist():
            terms = [(part.weight, part.fold_indices[index]) for part in self.parts]
            predictions[:, validation_fold == index] = self._sum_terms(x[validation_fold == index], terms)
        return predictions

    def _sum_terms(self, x: Floats, terms: list[tuple[float, int]]) -> Floats:
        def predict_chunk(rows: slice) -> Floats:
            total = np.zeros((len(self.baseline), len(x[rows])))
            for weight, index in terms:
                if weight and total.size:
                    total += weight * self.predictors[index].predict(x[rows], self.kind)
            return total

        if len(x) < 2:
            return predict_chunk(slice(None))
        return np.hstack(map_parallel(predict_chunk, make_chunk_slices(len(x), 16), len(x)))
