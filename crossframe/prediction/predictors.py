"""The kinds of fitted predictor. Each maps features [row, feature] to the outcome's mean, as [target, row]."""

import os
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd

from crossframe.errors import CrossframeError, format_list
from crossframe.settings import Kind
from crossframe.stats.families import get_family
from crossframe.utils.arrays import Floats

TRUSTED_TYPES_VARIABLE = "CROSSFRAME_TRUSTED_TYPES"
_TRUSTED_PACKAGES = ("sklearn.", "lightgbm.")
_TRUSTED_TYPES = ("collections.OrderedDict", "collections.defaultdict", "numpy.dtype")


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """A GLM with `coefficients` [target, feature]. Each feature is first clipped to `low` and `high`."""

    intercepts: Floats
    coefficients: Floats
    low: Floats
    high: Floats

    def predict(self, x: Floats, kind: Kind) -> Floats:
        return apply_inverse_link(self.coefficients @ x.clip(self.low, self.high).T + self.intercepts[:, None], kind)


@dataclass(frozen=True, eq=False)
class TreePredictor:
    """Boosted trees in LightGBM's text format. The link is `intercepts` + `scales` * their score, by target.

    There is one text for each target, or one for all classes.
    """

    texts: tuple[str, ...]
    intercepts: Floats
    scales: Floats

    @cached_property
    def _boosters(self) -> list[Any]:
        import lightgbm  # A linear model is served without it.

        return [lightgbm.Booster(model_str=text) for text in self.texts]

    def predict(self, x: Floats, kind: Kind) -> Floats:
        scores = [booster.predict(x, raw_score=True, num_threads=1).reshape(len(x), -1) for booster in self._boosters]
        return apply_inverse_link((np.hstack(scores) * self.scales + self.intercepts).T, kind)


@dataclass(frozen=True, eq=False)
class EstimatorPredictor:
    """A scikit-learn estimator in skops' format, as an array of bytes. It was fitted on a frame of `columns`."""

    content: Any
    columns: tuple[str, ...]
    target_count: int

    @cached_property
    def _estimator(self) -> Any:
        return load_estimator(self.content.tobytes())

    def predict(self, x: Floats, kind: Kind) -> Floats:
        frame = pd.DataFrame(x, columns=list(self.columns))
        if kind not in ("binary", "multiclass"):
            return np.asarray(self._estimator.predict(frame), np.float64).reshape(len(x), -1).T
        probabilities = np.zeros((max(self.target_count, 2), len(x)))  # A rare class may be absent from a fold.
        probabilities[self._estimator.classes_] = self._estimator.predict_proba(frame).T
        return probabilities[-self.target_count :]


Predictor = LinearPredictor | TreePredictor | EstimatorPredictor


def apply_inverse_link(link: Floats, kind: Kind) -> Floats:
    """Classes share a softmax, so that their probabilities sum to 1."""
    if kind != "multiclass":
        return get_family(kind).apply_inverse_link(link)
    exponentials = np.exp(link - link.max(axis=0))
    probabilities: Floats = exponentials / exponentials.sum(axis=0)
    return probabilities


def load_estimator(content: bytes) -> Any:
    """Build only the classes of scikit-learn and LightGBM, and the types that the environment names."""
    import skops.io

    declared_types = {name.strip() for name in os.environ.get(TRUSTED_TYPES_VARIABLE, "").split(",")}
    names = skops.io.get_untrusted_types(data=content)
    if untrusted := [name for name in names if name not in declared_types and not _is_trusted(name)]:
        raise CrossframeError(
            f"The model's estimator holds {format_list(untrusted)}, which loading would import. If you trust that "
            f"code, set {TRUSTED_TYPES_VARIABLE}={','.join(untrusted)} wherever the model is trained or served."
        )
    return skops.io.loads(content, trusted=names)


def _is_trusted(name: str) -> bool:
    if not name.startswith(_TRUSTED_PACKAGES):
        return name in _TRUSTED_TYPES
    # A module also exposes what it imports, so the class must be defined in the package.
    value = resolve_name(name)
    return isinstance(value, type) and f"{value.__module__}.".startswith((*_TRUSTED_PACKAGES, "_loss."))
