"""Square cells over a pair of coordinates, for the map."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from crossframe.plan.grids import compute_longitude_stretch
from crossframe.report.effects.labels import MISSING_LABEL, BucketLabels
from crossframe.utils.arrays import Floats, Ints

_MAX_CELLS_PER_SIDE, _MIN_CELLS_PER_SIDE = 30, 5
_OUTLIER_FRACTION = 0.005  # On each side. A mistyped coordinate must not set the map's extent.
_OUTSIDE_LABEL = "(outside the map)"


@dataclass(frozen=True)
class PlaceGrid:
    """The cells between `latitude_edges` and `longitude_edges`, by rows, then a bucket for outliers and for nulls."""

    latitude_edges: Floats
    longitude_edges: Floats

    @classmethod
    def from_points(cls, latitudes: Floats, longitudes: Floats) -> Self:
        points = np.stack([latitudes, longitudes])[:, ~np.isnan(latitudes + longitudes)]
        points = points if points.size else np.zeros((2, 1))
        low, high = np.quantile(points, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], axis=1)
        aspect = np.array([1, compute_longitude_stretch(np.array([low[0], high[0]]))])
        count = np.clip(math.sqrt(points.shape[1]) / 2, _MIN_CELLS_PER_SIDE, _MAX_CELLS_PER_SIDE)
        steps = [float(f"{step:.2g}") for step in (((high - low) / aspect).max() or 1) / count * aspect]
        edges = [
            np.arange(math.floor(start / step) - 1, math.floor(stop / step) + 3) * step
            for start, stop, step in zip(low, high, steps, strict=True)
        ]
        return cls(*(np.array([float(f"{edge:.12g}") for edge in axis_edges]) for axis_edges in edges))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.latitude_edges) - 1, len(self.longitude_edges) - 1

    @property
    def size(self) -> int:
        return math.prod(self.shape) + 2

    def find_buckets(self, latitudes: Floats, longitudes: Floats) -> Ints:
        row = np.searchsorted(self.latitude_edges, latitudes, "right") - 1
        column = np.searchsorted(self.longitude_edges, longitudes, "right") - 1
        is_inside = (row >= 0) & (row < self.shape[0]) & (column >= 0) & (column < self.shape[1])
        return np.where(is_inside, row * self.shape[1] + column, self.size - 2 + np.isnan(latitudes + longitudes))

    def make_labels(self, buckets: Ints) -> BucketLabels:
        is_cell = buckets < self.size - 2
        row, column = np.divmod(buckets * is_cell, self.shape[1])
        edges = {
            "south": self.latitude_edges[row],
            "north": self.latitude_edges[row + 1],
            "west": self.longitude_edges[column],
            "east": self.longitude_edges[column + 1],
        }
        other_texts = {self.size - 2: _OUTSIDE_LABEL, self.size - 1: MISSING_LABEL}
        texts = [
            other_texts.get(bucket) or "{:.12g} to {:.12g} & {:.12g} to {:.12g}".format(*cell_edges)
            for bucket, *cell_edges in zip(buckets.tolist(), *edges.values(), strict=True)
        ]
        return BucketLabels(texts, {name: np.where(is_cell, values, np.nan) for name, values in edges.items()})
