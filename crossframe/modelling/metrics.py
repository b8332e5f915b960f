"""Measure predictions against outcomes. Both have shape [target, row], and with an exposure they are rates."""

import numpy as np

from crossframe.settings import Kind
from crossframe.stats.families import get_family
from crossframe.utils.arrays import Floats, safe_divide, sum_by_group

_CALIBRATION_BINS = 10


def compute_metrics(
    kind: Kind, outcome: Floats, predictions: Floats, weights: Floats, baseline: Floats
) -> dict[str, float]:
    """Return the metrics of `kind` by name. `skill` is 1 - loss / the loss of the constant `baseline` [target]."""

    def compute_mean(values: Floats) -> float:
        return float(np.average(values, axis=-1, weights=weights).mean())

    family, constant = get_family(kind), np.broadcast_to(baseline[:, None], outcome.shape)
    if kind == "survival":  # A relative hazard has no scale of its own.
        predictions, constant = (
            values * safe_divide(np.array(compute_mean(outcome)), compute_mean(values))
            for values in (predictions, constant)
        )
    loss, baseline_loss = (compute_mean(family.compute_loss(outcome, values)) for values in (predictions, constant))
    metrics = {"skill": 1 - loss / baseline_loss if baseline_loss else 0.0}
    if kind in ("binary", "multiclass"):
        likelihoods = (outcome * predictions).sum(axis=0)
        if kind == "binary":
            likelihoods += (1 - outcome[0]) * (1 - predictions[0])
        metrics["log_loss"] = -compute_mean(np.log(likelihoods.clip(1e-15)))
    if kind == "binary" and np.ptp(outcome) > 0:
        from sklearn.metrics import roc_auc_score  # Slow to import.

        metrics["auc"] = float(roc_auc_score(outcome[0], predictions[0], sample_weight=weights))
    if kind == "multiclass":
        metrics["accuracy"] = compute_mean((outcome.argmax(axis=0) == predictions.argmax(axis=0)).astype(np.float64))
    if kind == "numeric":
        metrics |= {"rmse": float(np.sqrt(loss)), "mae": compute_mean(np.abs(outcome - predictions))}
    if kind in ("numeric", "binary", "count", "amount"):
        metrics |= {"mean_outcome": compute_mean(outcome), "mean_prediction": compute_mean(predictions)}
    return metrics


def compute_calibration(kind: Kind, outcome: Floats, predictions: Floats, weights: Floats) -> list[dict[str, float]]:
    """Return the mean prediction and outcome in bins of the prediction: of all classes, or of the first target."""
    if kind == "multiclass":
        weights = np.tile(weights, len(outcome))
        y, predicted = outcome.ravel(), predictions.ravel()
    else:
        y, predicted = outcome[0], predictions[0]
    # Classes' probabilities are mostly near 0, so their bins hold equal shares of the probability.
    mass = weights * predicted if kind == "multiclass" else weights
    levels = np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS
    edges = np.quantile(predicted, levels, weights=mass, method="inverted_cdf")
    bins = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    totals, *sums = sum_by_group(np.array([weights, weights * predicted, weights * y]), bins, int(bins.max()) + 1)
    predicted_means, observed_means = sums / totals
    errors = np.sqrt(np.bincount(bins, (weights * (y - observed_means[bins])) ** 2)) / totals
    return [
        {"predicted": float(values[0]), "observed": float(values[1]), "standard_error": float(values[2])}
        for values in zip(predicted_means, observed_means, errors, strict=True)
    ]
