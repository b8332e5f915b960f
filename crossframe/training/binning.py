"""Unsupervised quantile binning and knot selection for numeric inputs."""

import numpy as np

from crossframe.plan.bases import BasisKind, BinBasis, KnotBasis
from crossframe.utils.arrays import Floats, Ints, take_sorted_sample

_QUANTILE_ROWS = 100_000
_MAX_FINE_KNOTS = 256
_MAX_INTERPOLATION_KNOTS = 64
_CURVE_QUANTILES = np.array([0.002, 0.01, *np.arange(1, 30) / 30, 0.99, 0.998])
_COARSE_QUANTILES = np.arange(1, 8) / 8
_PERIOD_QUANTILES = np.arange(1, 32) / 32
# As multiples of the training period's length. A forecast is constant after the last.
FORECAST_HORIZONS = np.array([1 / 1024, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 4])


def build_binned_bases(name: str, numbers: Floats) -> dict[BasisKind, BinBasis | KnotBasis]:
    """Return quantile `bins`, `knots` at the bin means, and `coarse` bins for pairs."""
    sample = _sample_numbers(numbers)
    run_starts = np.flatnonzero(sample[1:] > sample[:-1]) + 1
    bin_ends = _find_bin_ends(run_starts, _CURVE_QUANTILES * len(sample))
    coarse_bin_ends = _find_bin_ends(run_starts, _COARSE_QUANTILES * len(sample))
    starts, stops = np.append(0, bin_ends), np.append(bin_ends, len(sample))
    knots = (np.add.reduceat(sample, starts) / (stops - starts)).clip(sample[starts], sample[stops - 1])

    def build_bin_basis(ends: Ints) -> BinBasis:
        # Edges are midpoints between values, so that rounding error cannot change a value's bin.
        return BinBasis(name, sample[ends - 1] / 2 + sample[ends] / 2)

    return {
        "bins": build_bin_basis(bin_ends),
        "knots": KnotBasis(name, knots),
        "coarse": build_bin_basis(coarse_bin_ends),
    }


def build_fine_basis(name: str, numbers: Floats) -> KnotBasis:
    """Return the knots for custom coders: every distinct value, or `_MAX_FINE_KNOTS` quantiles if there are more."""
    sample = _sample_numbers(numbers)
    knots = np.unique(sample)
    if len(knots) > _MAX_FINE_KNOTS:
        knots = np.unique(np.quantile(sample, np.linspace(0, 1, _MAX_FINE_KNOTS), method="nearest"))
    return KnotBasis(name, knots)


def build_period_basis(name: str, times: Floats) -> KnotBasis:
    """Return knots at quantiles of `times`, and then at the `FORECAST_HORIZONS` after the latest."""
    sample, low, high = _sample_numbers(times), np.nanmin(times), np.nanmax(times)
    knots = np.union1d(np.quantile(sample, _PERIOD_QUANTILES, method="lower"), [low, high])
    return KnotBasis(name, np.append(knots, high + (high - low) * FORECAST_HORIZONS))


def build_interpolation_basis(name: str, levels: Floats) -> KnotBasis:
    """Return a knot at each integer level, or at the medians of `_MAX_INTERPOLATION_KNOTS` groups if there are more."""
    groups = np.array_split(np.sort(levels), min(len(levels), _MAX_INTERPOLATION_KNOTS))
    return KnotBasis(name, np.array([group[len(group) // 2] for group in groups]))


def _sample_numbers(numbers: Floats) -> Floats:
    """Return a sorted sample of the non-missing values, or a single zero if there are none."""
    sample = take_sorted_sample(numbers, _QUANTILE_ROWS)
    return sample if len(sample) else np.zeros(1)


def _find_bin_ends(run_starts: Ints, quantile_ranks: Floats) -> Ints:
    """Return the exclusive end index, in a sorted sample, of every bin except the last.

    `run_starts` are the indices at which the value changes. Each of `quantile_ranks` is rounded up to one of them.
    """
    if len(run_starts) <= len(quantile_ranks):
        return run_starts
    run_indices = np.searchsorted(run_starts, np.ceil(quantile_ranks).astype(run_starts.dtype))
    # A value that spans several quantiles, such as 0, gets an edge on each side, and so a separate bin.
    tied_indices = run_indices[1:][run_indices[1:] == run_indices[:-1]]
    return run_starts.take(np.unique(np.concatenate([run_indices, tied_indices - 1]).clip(0, len(run_starts) - 1)))
