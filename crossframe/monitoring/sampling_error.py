"""Bounds on the sampling error of a batch's statistics."""

import numpy as np
from scipy import special

from crossframe.plan.spec import Profile

DRIFT_ALPHA = 0.001  # The family-wise error rate of a batch, divided among its tests.
# Period effects are heavy-tailed, so a normal batch may deviate this many times more than the training periods did.
HEAVY_TAIL_FACTOR = 3


class SamplingError:
    """Bounds on a batch's sampling error. Correlation within a period reduces the effective sample size."""

    def __init__(self, alpha: float, intraclass_correlation: float = 0.0, period_rows: float = 1.0) -> None:
        self._alpha, self._intraclass_correlation, self._period_rows = alpha, intraclass_correlation, period_rows

    @classmethod
    def from_profile(cls, profile: Profile, alpha: float) -> SamplingError:
        return cls(alpha, profile.intraclass_correlation, profile.period_rows)

    def compute_excess_change(
        self, count: float, rows: float, training_fraction: float, training_rows: float, clustered: bool = False
    ) -> float:
        """Return the signed change in a proportion that exceeds its sampling error."""
        # The arcsine transform makes the standard error independent of the proportion, even near 0.
        variance_factor = self._compute_variance_factor(rows, training_rows, clustered)
        margin = -special.ndtri(self._alpha) * np.sqrt(variance_factor) / 2
        angle, training_angle = np.arcsin(np.sqrt([count / max(rows, 1), training_fraction]))
        return float(np.sin(np.clip(training_angle, angle - margin, angle + margin)) ** 2 - training_fraction)

    def compute_shift_threshold(self, profile: Profile, rows: float, limit: float) -> float:
        """Return the total variation distance above which a batch has shifted."""
        # The expected distance follows from the buckets' standard errors. McDiarmid's inequality bounds the excess.
        shares = profile.shares
        variance_factor = self._compute_variance_factor(rows, profile.rows, clustered=True)
        expected_distance = np.sqrt(shares * (1 - shares) * variance_factor / (2 * np.pi)).sum()
        return float(expected_distance + max(limit, np.sqrt(-np.log(self._alpha) * variance_factor / 2)))

    def _compute_variance_factor(self, rows: float, training_rows: float, clustered: bool) -> float:
        rows = max(rows, 1)
        correlation = min(HEAVY_TAIL_FACTOR * self._intraclass_correlation, 1)
        design_effect = 1 + correlation * max(min(rows, self._period_rows) - 1, 0) if clustered else 1
        return design_effect / rows + 1 / max(training_rows, 1)
