"""Fit the user's scikit-learn estimator."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from crossframe.errors import CrossframeError
from crossframe.modelling.data import ModelData
from crossframe.prediction.predictors import EstimatorPredictor
from crossframe.settings import get_import_path
from crossframe.utils.arrays import Bools


def fit_estimator(data: ModelData, factory: Callable[[], Any], mask: Bools) -> EstimatorPredictor:
    """Fit `factory()` on the rows in `mask`. A class is passed as its index, and an exposure as the rate's weight."""
    import skops.io  # Slow to import.
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    name = f"The model {get_import_path(factory)}"
    is_class, outcome = data.kind in ("binary", "multiclass"), data.outcome[:, mask]
    y = outcome[0] if len(outcome) == 1 else outcome.argmax(axis=0) if is_class else outcome.T
    method = "predict_proba" if is_class else "predict"
    try:
        estimator = final_step = factory()
        if not (hasattr(estimator, "fit") and hasattr(estimator, method)):
            raise CrossframeError(f"{name} must return an estimator with fit and {method}, for a {data.kind} outcome.")
        prefix, arguments = "", {}
        while isinstance(final_step, Pipeline):
            step_name, final_step = final_step.steps[-1]
            prefix += f"{step_name}__"
        if np.ptp(data.weights) > 0:
            if not has_fit_parameter(final_step, "sample_weight"):
                raise CrossframeError(f"{name} takes no sample_weight, which weights and exposure need. Use another.")
            arguments[f"{prefix}sample_weight"] = data.weights[mask]
        x = pd.DataFrame(data.x[mask], columns=list(data.columns))
        content = skops.io.dumps(estimator.fit(x, y.astype(np.intp) if is_class else y, **arguments))
    except CrossframeError:
        raise
    except Exception as error:
        raise CrossframeError(f"{name} cannot be fitted and saved ({type(error).__name__}: {error}).") from error
    return EstimatorPredictor(np.frombuffer(content, np.uint8), data.columns, len(outcome))
