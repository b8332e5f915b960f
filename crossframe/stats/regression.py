"""Dense ridge, least-squares and generalized linear regressions with few terms."""

from collections.abc import Callable

import numpy as np

from crossframe.utils.arrays import Floats, make_chunk_slices
from crossframe.utils.parallel import map_parallel

_TYPICAL_TERM_COUNT = 32
_MAX_ITERATIONS = 50
_CONVERGENCE_TOLERANCE = 1e-3  # A step of 1/30 standard error, after which the error is about its square.


def solve_ridge(gram: Floats, cross_products: Floats, penalty: Floats | float) -> Floats:
    """Solve (XᵀWX + diag(penalty))·β = XᵀWy, given `gram` [term, term] and `cross_products` [term, ...]."""
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), cross_products).astype(np.float64, copy=False)


def fit_least_squares(design: Floats, y: Floats, weights: Floats) -> Floats:
    """Regress `y` [..., row] on `design` [term, row], as [..., term]. A 1e-6 ridge penalty handles collinearity."""
    products = sum_over_chunks(lambda rows: (design[:, rows] * weights[rows]) @ y[..., rows].T, len(weights))
    return solve_ridge(_compute_gram_matrix(design, weights), products, 1e-6).T.astype(np.float64)


def sum_over_chunks(compute_chunk_sum: Callable[[slice], Floats], n_rows: int) -> Floats:
    """Sum `compute_chunk_sum` over cache-sized row chunks, in parallel."""
    total: Floats = np.sum(
        map_parallel(compute_chunk_sum, make_chunk_slices(n_rows, _TYPICAL_TERM_COUNT), n_rows), axis=0
    )
    return total


def _compute_gram_matrix(design: Floats, weights: Floats) -> Floats:
    def compute_chunk_gram(rows: slice) -> Floats:
        scaled = design[:, rows] * np.sqrt(weights[rows])
        products: Floats = scaled @ scaled.T
        return products

    return sum_over_chunks(compute_chunk_gram, len(weights))


def fit_newton_raphson(
    design: Floats,
    weights: Floats,
    intercept: float,
    compute_score_and_information: Callable[[Floats], tuple[Floats, Floats]],
    ridge: float,
) -> Floats:
    """Fit `design` [term, row], whose first term is constant, by Newton's method starting from `intercept`.

    `compute_score_and_information` takes each row's linear predictor. `ridge` is the L2 penalty on the slopes.
    """
    penalty = ridge * np.diag([1e-6, *[1.0] * (len(design) - 1)])
    coefficients = np.zeros(len(design))
    coefficients[0] = intercept

    def compute_gradient(coefficients: Floats) -> tuple[Floats, Floats]:
        score, information = compute_score_and_information(coefficients @ design)
        return design @ (weights * score) - penalty @ coefficients, weights * information

    gradient, information = compute_gradient(coefficients)
    for _ in range(_MAX_ITERATIONS):
        step = solve_ridge(_compute_gram_matrix(design, information), gradient, penalty.diagonal())
        if step @ gradient < _CONVERGENCE_TOLERANCE * weights.mean():
            return coefficients + step
        step /= max(1, np.abs(step).max() / (2 + np.abs(coefficients[1:]).max(initial=0)))
        slope = step @ gradient
        # Backtracking line search: under quasi-separation, full Newton steps oscillate.
        for _ in range(_MAX_ITERATIONS):
            gradient, information = compute_gradient(coefficients + step)
            if step @ gradient > -slope / 2:
                break
            step, slope = step / 2, slope / 2
        coefficients += step
    return coefficients
