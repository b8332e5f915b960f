"""Ridge regression on very many sparse terms, with its penalty chosen by marginal likelihood.

A few Lanczos steps from each target give its solution for every penalty at once. As many from a Rademacher probe vector
give the likelihood's log-determinant (stochastic Lanczos quadrature: Ubaru, Chen and Saad, 2017).
"""

from collections.abc import Callable

import numpy as np

from crossframe.stats.shrinkage import SMOOTHING_GRID
from crossframe.utils.arrays import Floats, safe_divide

_MAX_LANCZOS_STEPS, _MAX_PROBE_STEPS = 20, 10
_TARGET_BATCH_SIZE = 16
_BREAKDOWN_TOLERANCE = 1e-7

# Multiplies [vector, term] by the terms' Gram matrix.
GramOperator = Callable[[Floats], Floats]


def fit_ridge_coefficients(
    gram: GramOperator, cross_products: Floats, sum_of_squares: Floats, n_rows: float, min_penalty: float
) -> Floats:
    """Return coefficients [target, term] from `cross_products` (Xᵀy, [target, term]) and `sum_of_squares` (yᵀy).

    Each target's penalty is selected from the values of `SMOOTHING_GRID` that are at least `min_penalty`.
    """
    penalties = SMOOTHING_GRID[min_penalty <= SMOOTHING_GRID]
    probe = 2.0 * np.random.default_rng(0).integers(2, size=(1, cross_products.shape[1])) - 1
    ritz_values, components, _, _ = _run_lanczos(gram, probe, _MAX_PROBE_STEPS)
    log_determinant = components[0] ** 2 @ np.log1p(ritz_values[0, :, None] / penalties)
    coefficients = np.empty_like(cross_products)
    for start in range(0, len(cross_products), _TARGET_BATCH_SIZE):
        batch = slice(start, start + _TARGET_BATCH_SIZE)
        ritz_values, components, ritz_vectors, basis = _run_lanczos(gram, cross_products[batch], _MAX_LANCZOS_STEPS)
        solutions = components[..., None] / (ritz_values[..., None] + penalties)
        residual_squares = sum_of_squares[batch, None] - (components[..., None] * solutions).sum(axis=1)
        # The last term is the gamma prior of `shrinkage`: it stops a weak feature being constant in only some folds.
        cost = max(n_rows - 1, 0) * np.log(np.maximum(residual_squares, 1e-300)) + log_determinant + np.log(penalties)
        best_solutions = np.take_along_axis(solutions, cost.argmin(axis=1)[:, None, None], axis=2)
        coefficients[batch] = ((ritz_vectors @ best_solutions).swapaxes(1, 2) @ basis)[:, 0]
    return coefficients


def _run_lanczos(gram: GramOperator, start_vectors: Floats, max_steps: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Run the Lanczos iteration from each of `start_vectors`.

    Return for each the Ritz values, its components along the Ritz vectors, those vectors [step, value], and the Krylov
    basis [step, term].
    """
    vector_count, term_count = start_vectors.shape
    step_count, norms = min(max_steps, term_count), np.linalg.norm(start_vectors, axis=1, keepdims=True)
    basis, projected = (
        np.zeros((vector_count, step_count, term_count)),
        np.zeros((vector_count, step_count, step_count)),
    )
    vectors = safe_divide(start_vectors, norms)
    for step in range(step_count):
        basis[:, step] = vectors
        previous_vectors, vectors = basis[:, : step + 1], np.ascontiguousarray(gram(vectors))
        # Full reorthogonalization stops rounding errors from changing the result.
        projections = previous_vectors @ vectors[..., None]
        projected[:, step, : step + 1] = projections[..., 0]
        vectors -= (projections.swapaxes(1, 2) @ previous_vectors)[:, 0]
        residual_norms = np.sqrt(np.vecdot(vectors, vectors))[:, None]
        vectors *= safe_divide(
            1, residual_norms * (residual_norms > _BREAKDOWN_TOLERANCE * np.abs(projected).max(axis=(1, 2))[:, None])
        )
    ritz_values, ritz_vectors = np.linalg.eigh(projected)
    return np.maximum(ritz_values, 0), ritz_vectors[:, 0] * norms, ritz_vectors, basis
