"""Shrinkage of correlated effects, such as those of adjacent bins or shared substrings.

In the eigenbasis of the Gram matrix the effects are independent, and are shrunk in the same way as levels.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.sparse import csr_array

from crossframe.stats.shrinkage import choose_smoothing_given_variance
from crossframe.utils.arrays import Floats, safe_divide


@dataclass(frozen=True)
class Smoother:
    """An eigendecomposition: `basis` is [..., bucket, eigenvector], and `eigenvalues` act as bucket sizes."""

    eigenvalues: Floats
    basis: Floats

    def to_eigenbasis(self, residual_sum: Floats) -> Floats:
        rotated: Floats = (residual_sum[..., None, :] @ self.basis)[..., 0, :] * (self.eigenvalues > 0)
        return rotated

    def from_eigenbasis(self, effects: Floats) -> Floats:
        restored: Floats = (self.basis @ effects[..., None])[..., 0]
        return restored

    def apply_gram_matrix(self, effects: Floats) -> Floats:
        """Return the residual sums that `effects` explain. Requires an orthonormal `basis`."""
        return self.from_eigenbasis(self.eigenvalues * self.to_eigenbasis(effects))


@dataclass(frozen=True)
class ShrinkageResult:
    """`effects` [target, set, bucket], the selected λ, and twice their log-likelihood ratio against zero effects."""

    effects: Floats
    smoothing: Floats
    likelihood_ratio: Floats


def shrink_effects(
    size: Floats,
    residual_sum: Floats,
    residual_variance: Floats,
    *,
    ordered: bool,
    allow_zero_variance: bool,
    shared: bool,
    tolerance: float = 0,
) -> ShrinkageResult:
    """Shrink levels towards 0, or `ordered` bins towards each other. See `choose_smoothing_given_variance`."""
    smoother = build_bin_smoother(size) if ordered else None
    if smoother:
        size, residual_sum = smoother.eigenvalues, smoother.to_eigenbasis(residual_sum)
    smoothing, likelihood_ratio = choose_smoothing_given_variance(
        size, residual_sum, residual_variance, allow_zero_variance, shared, tolerance
    )
    effects = residual_sum / (size + smoothing)
    return ShrinkageResult(smoother.from_eigenbasis(effects) if smoother else effects, smoothing, likelihood_ratio)


def build_bin_smoother(size: Floats) -> Smoother:
    """Build a random-walk prior over ordered bins, centred with the weights `size` [..., bin]."""
    steps = _build_random_walk_matrix(size.shape[-1])
    steps = steps - safe_divide(size, size.sum(axis=-1, keepdims=True))[..., None, :] @ steps
    eigenvalues, basis = _compute_eigendecomposition(steps.swapaxes(-1, -2) @ (steps * size[..., None]))
    return Smoother(eigenvalues, steps @ basis)


def build_substring_smoother(size: Floats, incidence: csr_array) -> Smoother:
    """Build a prior per substring, from `size` [target, level] and `incidence` [level, substring]."""
    gram = np.array([(incidence.T @ (incidence * sizes[:, None])).toarray() for sizes in size])
    return Smoother(*_compute_eigendecomposition(gram))


@cache
def _build_random_walk_matrix(bucket_count: int) -> Floats:
    """Map increments to values, as [bucket, increment]. The last (missing) bucket has its own increment."""
    steps: Floats = np.tri(bucket_count, bucket_count - 1, k=-1) / np.sqrt(max(bucket_count - 2, 1))
    steps[-1] = steps[:-1].mean(axis=0)
    steps[-1, -1] = 0.7
    return steps


def _compute_eigendecomposition(gram: Floats) -> tuple[Floats, Floats]:
    eigenvalues, basis = np.linalg.eigh(gram)
    return eigenvalues * (eigenvalues > 1e-12 * eigenvalues[..., -1:]), basis
