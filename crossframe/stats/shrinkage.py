"""Select the prior weight λ by the marginal likelihood of a random-intercept model.

Arrays have one row per training set. A bucket of size n with residual sum S has the effect S / (n + λ). The likelihood
depends on buckets only through n and S²/n, so they are aggregated into size classes (16 per doubling), and all of
`SMOOTHING_GRID` is evaluated at once.
"""

from dataclasses import dataclass

import numpy as np

from crossframe.stats.sufficient import Sums
from crossframe.utils.arrays import Floats, safe_divide

SMOOTHING_GRID = 2.0 ** (np.arange(-32, 145) / 8)

# The top bits of a float are its exponent and the first four binary digits after the point.
_MANTISSA_SHIFT_BITS = 48
_MIN_BUCKET_SIZE, _MAX_BUCKET_SIZE = 2.0**-24, 2.0**40  # On the logit scale, one row of a rare class is a tiny size.
_MIN_SIZE_CLASS, _MAX_SIZE_CLASS = (
    np.array([_MIN_BUCKET_SIZE, _MAX_BUCKET_SIZE]).view(np.int64) >> _MANTISSA_SHIFT_BITS
).tolist()
_CLASS_SIZES = (np.arange(_MIN_SIZE_CLASS, _MAX_SIZE_CLASS + 1) << _MANTISSA_SHIFT_BITS).view(np.float64)[:, None]
_SHRINKAGE_FACTORS = SMOOTHING_GRID / (_CLASS_SIZES + SMOOTHING_GRID)
_LOG_DETERMINANT_TERMS = np.log1p(_CLASS_SIZES / SMOOTHING_GRID)
_LOG_DETERMINANT_TERMS[0] = 0  # The size class of empty buckets.

# A gamma prior on the effects' standard deviation (Chung et al., 2013) keeps λ finite. Without it, a weak feature could
# be constant in every fold but not in the plan, so new data would far exceed the training range.
_PRIOR_PENALTY = np.log(SMOOTHING_GRID)


@dataclass(frozen=True)
class GroupStats:
    """Each bucket's `size` in rows [set, bucket], and its `residual_sum` about `mean` [target, set, bucket]."""

    size: Floats
    residual_sum: Floats
    mean: Floats

    @classmethod
    def from_sums(cls, bucket_sums: Sums, total: Sums, effective: bool) -> "GroupStats":
        """If `effective`, use Kish's effective sample size for weights, but not for exposure, which adds precision."""
        mean = safe_divide(total.outcome, total.weight)
        residual_sum = bucket_sums.outcome - bucket_sums.weight * mean
        if not bucket_sums.weighted:
            return cls(bucket_sums.weight, residual_sum, mean)
        rows_per_weight = (
            safe_divide(bucket_sums.weight, bucket_sums.weight_powers[1])
            if effective and not bucket_sums.has_exposure
            else safe_divide(total.counts, total.weight)
        )
        return cls(bucket_sums.weight * rows_per_weight, residual_sum * rows_per_weight, mean)

    def compute_effects(self, smoothing: Floats) -> Floats:
        effects: Floats = self.residual_sum / np.maximum(self.size + smoothing, 1e-300)
        return effects


class MarginalLikelihood:
    """The likelihood terms that depend only on `size` [model, bucket], reusable for many residual sums.

    `log_determinant` is [model, λ].
    """

    def __init__(self, size: Floats) -> None:
        self._clipped_sizes = np.minimum(np.maximum(size, _MIN_BUCKET_SIZE), _MAX_BUCKET_SIZE)
        size_classes = self._clipped_sizes.view(np.int64) >> _MANTISSA_SHIFT_BITS
        class_count = int(size_classes.max()) - _MIN_SIZE_CLASS + 1
        size_classes -= _MIN_SIZE_CLASS - np.arange(0, len(size) * class_count, class_count)[:, None]
        self._size_classes, self._shape = size_classes.ravel(), (len(size), class_count)
        counts = np.bincount(self._size_classes, minlength=len(size) * class_count).reshape(self._shape)
        self._row_offsets = np.arange(0, len(size) * len(SMOOTHING_GRID), len(SMOOTHING_GRID))
        self._nonempty_classes = np.add.reduce(counts).nonzero()[0]
        self._shrinkage_factors = _SHRINKAGE_FACTORS.take(self._nonempty_classes, axis=0)
        self.log_determinant: Floats = counts.take(self._nonempty_classes, axis=1) @ _LOG_DETERMINANT_TERMS.take(
            self._nonempty_classes, axis=0
        )

    def compute_residual_squares(self, squares: Floats) -> Floats:
        """Return the residual sum of squares [model, λ], given the buckets' squared sums `squares` [model, bucket]."""
        sums = np.bincount(self._size_classes, (squares / self._clipped_sizes).ravel(), self._shape[0] * self._shape[1])
        residual_squares: Floats = (
            sums.reshape(self._shape).take(self._nonempty_classes, axis=1) @ self._shrinkage_factors
        )
        return residual_squares

    def select_smoothing(
        self, squares: Floats, allow_zero_variance: bool, tolerance: float = 0, penalty: float = 0
    ) -> tuple[Floats, Floats]:
        """Return each model's λ and likelihood ratio, as in `choose_smoothing_given_variance`.

        `squares` is divided by the residual variance. `penalty` / λ² is added to the cost.
        """
        cost = self.compute_residual_squares(squares) + self.log_determinant
        if penalty:
            cost += penalty / SMOOTHING_GRID**2
        penalised = cost if allow_zero_variance else cost + _PRIOR_PENALTY
        if tolerance:
            penalised = np.maximum(penalised, penalised.min(axis=1, keepdims=True) + tolerance)
        best_index = penalised.argmin(axis=1)
        return SMOOTHING_GRID.take(best_index), cost[:, -1] - cost.take(best_index + self._row_offsets)


def choose_smoothing(groups: GroupStats, bucket_sums: Sums, total: Sums, squares: Floats, shared: bool) -> Floats:
    """Return λ as [set, 1] if `shared`, or else as [target, set, 1], the shape of `squares` (Σ w·y²)."""
    likelihood = MarginalLikelihood(groups.size)
    residual_squares = np.array(
        [likelihood.compute_residual_squares(target * target) for target in groups.residual_sum]
    )
    explained = np.einsum(
        "tfc,tfc->tf", bucket_sums.outcome, bucket_sums.outcome / np.maximum(bucket_sums.weight, 1e-300)
    )
    within, row_count = np.maximum(squares - explained[..., None], 0), total.weight
    if bucket_sums.has_exposure:
        row_count, within = total.counts, within * safe_divide(total.counts, total.weight)
    elif bucket_sums.weighted:
        row_count = groups.size.sum(axis=1, keepdims=True)
        residual_weight = total.weight - safe_divide(bucket_sums.weight_powers[1], bucket_sums.weight).sum(
            axis=1, keepdims=True
        )
        within = within * safe_divide(
            row_count - np.count_nonzero(bucket_sums.weight, axis=1, keepdims=True), residual_weight
        )
    deviance = np.maximum(row_count - 1, 0) * np.log(np.maximum(within + residual_squares, 1e-300))
    # Exclude classes absent from a training set, or a class's only row would influence its own encoding.
    cost = (deviance + likelihood.log_determinant) * (squares > 0)
    return SMOOTHING_GRID[((cost.sum(axis=0) if shared else cost) + _PRIOR_PENALTY).argmin(axis=-1), None]


def choose_smoothing_given_variance(
    size: Floats,
    residual_sum: Floats,
    residual_variance: Floats,
    allow_zero_variance: bool,
    shared: bool = True,
    tolerance: float = 0,
) -> tuple[Floats, Floats]:
    """Return λ, shaped as by `choose_smoothing`, and twice the log-likelihood ratio against zero effects.

    `size` and `residual_sum` are [target, set, bucket], and `residual_variance` is [target, set]. Unless
    `allow_zero_variance`, the prior keeps λ finite. The smallest λ within `tolerance` of the minimum cost is selected.
    """
    target_count, n_sets, _ = residual_sum.shape
    residual_variance = np.broadcast_to(residual_variance, (target_count, n_sets))[..., None]
    # Targets that share λ form one model with all their buckets. Targets with zero variance are ignored.
    sizes, squares = (
        values.swapaxes(0, 1).reshape(n_sets, -1) if shared else values.reshape(target_count * n_sets, -1)
        for values in (size * (residual_variance > 0), safe_divide(residual_sum * residual_sum, residual_variance))
    )
    smoothing, likelihood_ratio = MarginalLikelihood(sizes).select_smoothing(squares, allow_zero_variance, tolerance)
    return smoothing.reshape((n_sets, 1) if shared else (target_count, n_sets, 1)), likelihood_ratio.reshape(
        -1, n_sets
    ).sum(axis=0)


def compute_outcome_variance(total: Sums, squares: Floats) -> Floats:
    """Each target's variance, as [target, set, 1]."""
    return np.maximum(safe_divide(squares, total.weight) - safe_divide(total.outcome, total.weight) ** 2, 0)
