"""Joint posterior means and variances of crossed random effects, under a quadratic log-likelihood.

Conjugate gradients give the effects, and with perturbed data draws from the posterior too (Papandreou and Yuille,
2010). A factor's variance given the others has a closed form, so the draws measure only what those others add to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from crossframe.stats.smoothers import build_bin_smoother
from crossframe.utils.arrays import Floats, Ints, make_stride_slice, safe_divide, sum_by_group

_MAX_ITERATIONS = 60
_MAX_GRAM_ROWS = 40_000
_WELL_DETERMINED_RATIO, _MAX_EXACT_COEFFICIENTS = 5.0, 600


@dataclass(frozen=True)
class FactorPrior:
    """The prior of one factor with `bucket_count` levels or `ordered` bins. `buckets` holds each row's code."""

    buckets: Ints
    bucket_count: int
    smoothing: float
    ordered: bool


def compute_marginal_variance(
    information: Floats, smoothing: Floats | float, total_information: float, ordered: bool
) -> Floats:
    """Return the posterior variance of each bucket's effect relative to the overall mean."""
    if not ordered:
        return safe_divide(np.maximum(1 - safe_divide(information, total_information), 0), information + smoothing)
    smoother = build_bin_smoother(information)
    variance: Floats = smoother.basis**2 @ (1 / (smoother.eigenvalues + smoothing))
    return variance


def estimate_crossed_effects(
    priors: Sequence[FactorPrior], curvature: Floats, score: Floats, residual_variance: float, draw_count: int
) -> list[tuple[Floats, Floats]]:
    """Return each factor's centred effects and their variances. `score` is evaluated at zero effects."""
    total_information, rng = float(curvature.sum()), np.random.default_rng(0)
    informations = [sum_by_group(curvature[None], prior.buckets, prior.bucket_count)[0] for prior in priors]
    blocks = [_build_factor_block(prior, information) for prior, information in zip(priors, informations, strict=True)]
    basis = sparse.block_diag([block.basis for block in blocks], format="csr")
    size, smoothing, intercept_coupling = (
        np.concatenate([getattr(block, name) for block in blocks])[:, None]
        for name in ("information", "smoothing", "intercept_coupling")
    )
    widths = [len(block.information) for block in blocks]
    starts, design = np.cumsum([0, *widths[:-1]]), _build_indicator_matrix(priors)

    def sum_by_coefficient(by_row: Floats) -> Floats:
        """Return Xᵀ·`by_row`, with the intercept projected out."""
        by_bucket = design.T @ by_row - np.concatenate(informations)[:, None] * (by_row.sum(axis=0) / total_information)
        return np.asarray(basis.T @ by_bucket, np.float64)

    def apply_precision(coefficients: Floats) -> Floats:
        by_row = design @ (basis @ coefficients)
        by_row *= curvature[:, None]
        product: Floats = sum_by_coefficient(by_row) + smoothing * coefficients
        return product

    def solve_conditionally(sums: Floats) -> Floats:
        """Solve each factor's block separately. With the intercept, it is a diagonal minus a rank-1 matrix."""
        schur_complement = total_information - np.add.reduceat(intercept_coupling * size, starts)
        mean = safe_divide(np.add.reduceat(intercept_coupling * sums, starts), schur_complement)
        solution: Floats = sums / (size + smoothing) + intercept_coupling * np.repeat(mean, widths, axis=0)
        return solution

    # Collinear factors make the system ill-conditioned, so that conjugate gradients would stop early. Only coefficients
    # with a weak prior can cause this, so the preconditioner solves their block exactly.
    information_ratio = (size / smoothing)[:, 0]
    exact_indices = np.argsort(-information_ratio, kind="stable")[
        : min(int(np.count_nonzero(information_ratio > _WELL_DETERMINED_RATIO)), _MAX_EXACT_COEFFICIENTS)
    ]
    inverse = np.linalg.inv(
        _compute_gram_matrix(design, basis[:, exact_indices], curvature) + np.diag(smoothing[exact_indices, 0])
    )

    def apply_preconditioner(sums: Floats) -> Floats:
        remaining_sums = sums.copy()
        remaining_sums[exact_indices] = 0
        solution = solve_conditionally(remaining_sums)
        solution[exact_indices] = inverse @ sums[exact_indices]
        return solution

    scale = max(np.sqrt(residual_variance), 1e-6 * np.abs(score).max(), 1e-150)
    perturbed = np.column_stack(
        [score / scale, np.sqrt(curvature)[:, None] * rng.normal(size=(len(score), draw_count))]
    )
    sums = sum_by_coefficient(perturbed)
    sums[:, 1:] += np.sqrt(smoothing) * rng.normal(size=(len(size), draw_count))
    solution = _solve_conjugate_gradients(apply_precision, apply_preconditioner, sums)
    solution[:, 1:] -= solve_conditionally(sums[:, 1:])
    estimates = []
    for prior, information, bucket_effects in zip(
        priors,
        informations,
        np.split(basis @ solution, np.cumsum([prior.bucket_count for prior in priors[:-1]])),
        strict=True,
    ):
        centred = bucket_effects - information @ bucket_effects / total_information
        marginal_variance = compute_marginal_variance(information, prior.smoothing, total_information, prior.ordered)
        estimates.append(
            (centred[:, 0] * scale, residual_variance * (marginal_variance + (centred[:, 1:] ** 2).mean(axis=1)))
        )
    return estimates


@dataclass(frozen=True)
class _FactorBlock:
    """A factor in a `basis` [bucket, coefficient] that diagonalizes its precision matrix."""

    basis: sparse.csr_array
    information: Floats
    smoothing: Floats
    intercept_coupling: Floats


def _build_factor_block(prior: FactorPrior, information: Floats) -> _FactorBlock:
    if not prior.ordered:
        smoothing = np.full(prior.bucket_count, prior.smoothing)
        identity = sparse.csr_array(sparse.eye_array(prior.bucket_count))
        return _FactorBlock(identity, information, smoothing, information / (information + smoothing))
    smoother = build_bin_smoother(information)  # Its eigenvectors are already centred.
    count = len(smoother.eigenvalues)
    return _FactorBlock(
        sparse.csr_array(smoother.basis), smoother.eigenvalues, np.full(count, prior.smoothing), np.zeros(count)
    )


def _build_indicator_matrix(priors: Sequence[FactorPrior]) -> sparse.csr_array:
    """Return the one-hot design matrix [row, bucket], with the factors' buckets concatenated."""
    starts = np.cumsum([0, *(prior.bucket_count for prior in priors)], dtype=np.int32)
    buckets = np.column_stack([prior.buckets for prior in priors]).astype(np.int32) + starts[:-1]
    row_pointers = np.arange(0, buckets.size + 1, len(priors), dtype=np.int32)
    return sparse.csr_array(
        (np.ones(buckets.size), buckets.ravel(), row_pointers), shape=(len(buckets), int(starts[-1]))
    )


def _compute_gram_matrix(design: sparse.csr_array, basis: sparse.csr_array, curvature: Floats) -> Floats:
    """Return the Gram matrix of the columns of `basis`, with the intercept projected out.

    It is used only for preconditioning, so a subsample of rows is sufficient.
    """
    buckets, row_slice = np.flatnonzero(np.diff(basis.indptr)), make_stride_slice(len(curvature), _MAX_GRAM_ROWS)
    design, dense = design[row_slice][:, buckets], basis[buckets].toarray()
    curvature = curvature[row_slice] * safe_divide(curvature.sum(), curvature[row_slice].sum())
    weighted = sparse.diags_array(curvature) @ design
    totals = weighted.sum(axis=0)
    gram: Floats = dense.T @ ((design.T @ weighted).toarray() - np.outer(totals, totals) / curvature.sum()) @ dense
    return gram


def _solve_conjugate_gradients(
    apply_matrix: Callable[[Floats], Floats], apply_preconditioner: Callable[[Floats], Floats], sums: Floats
) -> Floats:
    """Solve for all columns of `sums` at once, to a fraction of a standard error. SciPy's `cg` takes one column."""
    solution, residuals = np.zeros_like(sums), sums.copy()
    direction = apply_preconditioner(residuals)
    residual_norm = (residuals * direction).sum(axis=0)
    for _ in range(_MAX_ITERATIONS):
        if residual_norm.max() < 0.02 + 2e-4 * len(sums):
            break
        matrix_product = apply_matrix(direction)
        step_length = safe_divide(residual_norm, (direction * matrix_product).sum(axis=0))
        solution += step_length * direction
        residuals -= step_length * matrix_product
        preconditioned, previous_norm = apply_preconditioner(residuals), residual_norm
        residual_norm = (residuals * preconditioned).sum(axis=0)
        direction = preconditioned + safe_divide(residual_norm, previous_norm) * direction
    return solution
