"""A slow, obvious implementation of the level coders and the nested test, a row at a time."""

import math
import statistics

import numpy as np
from scipy import optimize, stats


def compute_weighted_mean(rows):
    return sum(row["w"] * row["y"] for row in rows) / sum(row["w"] for row in rows)


def encode_level(coder, level, rows, smoothing):
    """The value that `coder`, fitted on `rows`, gives to `level`."""
    if not rows:
        return 0.0
    level_rows = [row for row in rows if row["x"] == level]
    mean_weight = statistics.mean(row["w"] for row in rows)
    size = sum(row["w"] for row in level_rows) / mean_weight
    if coder == "prevalence":
        return (size or 0.5) / len(rows)
    if coder == "deviation":
        deviations = {}
        for other in {row["x"] for row in rows}:
            matches = [row for row in rows if row["x"] == other]
            if len(matches) > 1:
                deviations[other] = math.sqrt(
                    np.cov([row["y"] for row in matches], aweights=[row["w"] for row in matches])
                )
        return deviations.get(level, max(deviations.values(), default=0.0))
    if not level_rows:
        return 0.0
    overall = compute_weighted_mean(rows)
    shrunk = (size * compute_weighted_mean(level_rows) + smoothing * overall) / (size + smoothing)
    if coder == "impact":
        return shrunk - overall
    return 0.0 if overall in (0, 1) else math.log(shrunk / (1 - shrunk)) - math.log(overall / (1 - overall))


def compute_cross_frame(coder, rows, smoothing, is_visible=lambda other, row: other["fold"] != row["fold"]):
    return [
        encode_level(coder, row["x"], [other for other in rows if is_visible(other, row)], smoothing) for row in rows
    ]


def compute_nested_p_value(rows, smoothing):
    codes = np.array(compute_cross_frame("impact", rows, smoothing, lambda other, row: other["fold"] < row["fold"]))
    total = variance = third_moment = 0
    for fold in {row["fold"] for row in rows}:
        in_fold = np.array([row["fold"] == fold for row in rows])
        e, y, n = codes[in_fold], np.array([row["y"] for row in rows])[in_fold], in_fold.sum()
        e, y = e - e.mean(), y - y.mean()
        e *= math.sqrt(sum(row["fold"] < fold for row in rows)) / (e.std() or 1)
        total += e @ y
        variance += (e**2).sum() * (y**2).sum() / (n - 1)
        third_moment += n * (e**3).sum() * (y**3).sum() / ((n - 1) * (n - 2))
    skew = third_moment / variance**1.5
    return stats.pearson3(max(skew, 0.2)).sf(total / math.sqrt(variance) - abs(skew) / 2)


def estimate_smoothing(levels, y):
    """Maximise the random-intercept model's likelihood, with its full covariance matrix and the gamma prior."""
    matches, y = levels[:, None] == levels, y - y.mean()

    def compute_loss(log_smoothing):
        covariance = np.eye(len(y)) + matches / math.exp(log_smoothing)
        residual_term = (len(y) - 1) * math.log(y @ np.linalg.solve(covariance, y))
        return residual_term + np.linalg.slogdet(covariance)[1] + log_smoothing

    return math.exp(optimize.minimize_scalar(compute_loss, bounds=(-2, 10)).x)
