"""Multi-scale grids over two coordinates, with bilinear interpolation between the four nodes around a point."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from crossframe.plan.bases import GridBasis, GridKey
from crossframe.plan.design_matrix import DesignMatrix
from crossframe.utils.arrays import Floats, make_stride_slice

GRID_STRIDE = 2**23  # A node's key, (scale * GRID_STRIDE + row) * GRID_STRIDE + column, is exact in a double.
CORNER_OFFSETS = (0, 1, GRID_STRIDE, GRID_STRIDE + 1)

_MAX_SCALES = 8
_MAX_GRID_SQUARES = 10_000  # Bounds the size of a plan.
_MAX_SAMPLED_POINTS = 100_000


def iter_corner_weights(basis: GridBasis, north_offset: Any, east_offset: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the key and bilinear weight of each surrounding node. Offsets are scalars or arrays, from `basis.low`."""
    for scale, (height, width) in enumerate(basis.steps):
        (row, row_fraction), (column, column_fraction) = (
            divmod(north_offset / height, 1),
            divmod(east_offset / width, 1),
        )
        base_key = (scale * GRID_STRIDE + row) * GRID_STRIDE + column
        weights = (
            (1 - row_fraction) * (1 - column_fraction),
            (1 - row_fraction) * column_fraction,
            row_fraction * (1 - column_fraction),
            row_fraction * column_fraction,
        )
        yield from ((base_key + corner, weight) for corner, weight in zip(CORNER_OFFSETS, weights, strict=True))


def compute_node_weights(basis: GridBasis, latitude: float, longitude: float) -> list[tuple[int, float]]:
    """Return the (bucket, weight) pairs of one point."""
    coordinates = zip((latitude, longitude), basis.low, basis.high, strict=True)
    corner_weights = iter_corner_weights(basis, *(min(max(value, low), high) - low for value, low, high in coordinates))
    return [(basis.bucket_by_value[key], weight) for key, weight in corner_weights if key in basis.bucket_by_value]


def build_grid_matrix(basis: GridBasis, latitudes: Floats, longitudes: Floats) -> DesignMatrix:
    """Vectorized `compute_node_weights`. A point with a missing coordinate gets an empty row."""
    coordinates = zip((latitudes, longitudes), basis.low, basis.high, strict=True)
    nodes, shape = pd.Index(basis.nodes), (len(CORNER_OFFSETS) * len(basis.steps), len(latitudes))
    buckets, weights = np.empty(shape, np.int32), np.empty(shape)
    for index, (keys, weight) in enumerate(
        iter_corner_weights(basis, *(values.clip(low, high) - low for values, low, high in coordinates))
    ):
        buckets[index], weights[index] = nodes.get_indexer(pd.Index(keys, copy=False)), weight
    is_node = buckets.T >= 0
    indptr = np.append(0, np.cumsum(is_node.sum(axis=1)))
    return DesignMatrix(
        (csr_array((weights.T[is_node], buckets.T[is_node], indptr), shape=(len(latitudes), basis.size)),)
    )


def compute_longitude_stretch(latitudes: Floats) -> float:
    """Return how many units of longitude are as long as one of latitude. It is 1 if they cannot be degrees."""
    in_degrees = np.abs(latitudes).max() <= 90
    return 1 / max(math.cos(math.radians(np.median(latitudes))), 0.1) if in_degrees else 1.0


def build_grid_basis(key: GridKey, latitudes: Floats, longitudes: Floats) -> GridBasis:
    """Choose spacings from half the data's extent down to about two points per square. The outcome is not used."""
    distinct_points = (latitudes + 1j * longitudes)[~np.isnan(latitudes + longitudes)]
    distinct_points = np.unique(distinct_points[make_stride_slice(len(distinct_points), _MAX_SAMPLED_POINTS)])
    points = np.stack([distinct_points.real, distinct_points.imag]) if len(distinct_points) else np.zeros((2, 1))
    low, high = points.min(axis=1), points.max(axis=1)
    aspect = np.array([1, compute_longitude_stretch(points[0])])
    points = points - low[:, None]
    isotropic_points = points / aspect[:, None]
    min_step = max(isotropic_points.max() / (GRID_STRIDE - 2), 1e-100)
    coarsest = finest = max(np.ptp(np.quantile(isotropic_points, [0.01, 0.99], axis=1), axis=0).max() / 2, min_step)

    def count_occupied_squares(step: float) -> int:
        return len(pd.unique(np.floor(isotropic_points[0] / step) * GRID_STRIDE + np.floor(isotropic_points[1] / step)))

    while (
        finest / 2 > min_step
        and 2 * count_occupied_squares(finest) < len(distinct_points)
        and count_occupied_squares(finest / 2) <= _MAX_GRID_SQUARES
    ):
        finest /= 2
    sizes = np.geomspace(coarsest, finest, min(round(math.log2(coarsest / finest)) + 1, _MAX_SCALES))
    steps = tuple((float(size), float(size * aspect[1])) for size in sizes)
    bounds = (float(low[0]), float(low[1])), (float(high[0]), float(high[1]))
    corner_weights = iter_corner_weights(GridBasis(*key.inputs, *bounds, steps, np.empty(0)), *points)
    return GridBasis(
        *key.inputs, *bounds, steps, np.unique(np.concatenate([pd.unique(keys) for keys, _ in corner_weights]))
    )
