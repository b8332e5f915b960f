"""The test that selects a feature or a split from the outcome, and the correction of p-values for that selection.

Each search reduces a candidate to a z-score, and compares it with `compute_critical_z` of its number of candidates.
"""

import numpy as np
from scipy import special

from crossframe.utils.arrays import Floats, safe_divide

# The nominal probability that a search selects any candidate in pure noise.
SELECTION_ALPHA = 0.01


def compute_selection_correction(candidate_count: float = 1) -> float:
    """Return the Bonferroni factor for the p-value of a feature that was selected among `candidate_count`."""
    return candidate_count / SELECTION_ALPHA


def compute_critical_z(candidate_count: float = 1) -> float:
    """Return the one-sided critical value. Its square is that of a variance component's likelihood ratio."""
    return float(-special.ndtri(SELECTION_ALPHA / candidate_count))


def compute_chi_square_z(sums: Floats, variances: Floats) -> Floats:
    """Return the Wilson-Hilferty z-score of the residual `sums` by bucket, which have shape [target, ..., bucket]."""
    degrees_of_freedom = np.maximum((variances > 0).sum(axis=(0, -1)), 1)
    chi_square = safe_divide(sums**2, variances).sum(axis=(0, -1))
    cube_root_variance = 2 / (9 * degrees_of_freedom)
    z_score: Floats = (np.cbrt(chi_square / degrees_of_freedom) - 1 + cube_root_variance) / np.sqrt(cube_root_variance)
    return z_score


def is_gain_significant(cluster_gains: Floats, unit_loss: float) -> bool:
    """Return whether a term reduces the held-out loss by more than one cluster-robust standard error.

    A term with no signal has a negative expected gain, and so rarely passes. The term is charged `unit_loss`, the
    loss of one observation, so that a systematic but negligible gain does not count.
    """
    return bool(cluster_gains.sum() - unit_loss > np.linalg.norm(cluster_gains))
