"""Equal-frequency binning."""

import numpy as np

from crossframe.utils.arrays import Floats


def compute_quantile_edges(sorted_sample: Floats, bin_count: int, *, include_minimum: bool = False) -> Floats:
    """Return the distinct order statistics that divide `sorted_sample` into `bin_count` equal-frequency bins."""
    if not len(sorted_sample):
        return sorted_sample
    ranks = np.arange(0 if include_minimum else 1, bin_count) * len(sorted_sample) // bin_count
    return np.unique(sorted_sample[ranks])
