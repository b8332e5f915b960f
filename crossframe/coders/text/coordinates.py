"""The coordinates coder: a smooth spatial effect, fitted as a sum of grid surfaces at several resolutions."""

import re

import numpy as np

from crossframe.coders.base import SUPERVISED_KINDS, Coder, TrainingSetBatch
from crossframe.coders.text.sparse_effects import RidgePrior, fit_ridge_features
from crossframe.errors import CrossframeError, format_value
from crossframe.plan.bases import GridKey
from crossframe.plan.features import Feature
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats

_LATITUDE_PATTERN = re.compile(r"\b(lat|latitud|latitude|latitudine|breitengrad)\b|latitude")
_LONGITUDE_PATTERN = re.compile(r"\b(lon|lng|long|longitud|longitude|longitudine|längengrad)\b|longitude")
_WELL_DETERMINED_ROWS = 100


def _list_coordinate_pairs(context: CoderContext) -> list[GridKey]:
    """Return the pairs in the `coordinates` setting, followed by those detected by name and range."""
    configured_keys = [GridKey(*pair) for pair in context.settings.coordinates]
    for name in (name for key in configured_keys for name in key.inputs):
        if name not in context.screen.number_inputs:
            reason = context.screen.unusable_reasons.get(name, "it is constant or not numeric")
            raise CrossframeError(
                f"coordinates names {format_value(name)}, which cannot be coded ({reason}). Remove that pair."
            )
    longitudes = _find_inputs_by_stem(context, _LONGITUDE_PATTERN, -180, 360)
    detected_keys = [
        GridKey(name, longitudes[stem])
        for stem, name in _find_inputs_by_stem(context, _LATITUDE_PATTERN, -90, 90).items()
        if stem in longitudes and not any(name in key.inputs for key in configured_keys)
    ]
    return list(dict.fromkeys(configured_keys + detected_keys))


def _find_inputs_by_stem(context: CoderContext, pattern: re.Pattern[str], low: float, high: float) -> dict[str, str]:
    """Return the inputs that match `pattern` and lie in [`low`, `high`], keyed by their name minus the match."""
    inputs_by_stem = {}
    for name in context.screen.number_inputs:
        normalized_name = re.sub(r"(?<=[a-z])(?=[A-Z\d])|[\W_]+", " ", name).lower()
        is_eligible = context.screen.is_encodable(name) and not context.screen.get_monotone_direction(name)
        if pattern.search(normalized_name) and context.inputs[name].type == "number" and is_eligible:
            sample = context.summary.numbers[name].sample
            if np.mean((low <= sample) & (sample <= high)) > 0.95:  # Tolerates typos and missing-value sentinels.
                inputs_by_stem[pattern.sub("", normalized_name)] = name
    return inputs_by_stem


def _compute_prior_scales(column_sums: Floats, n_rows: int) -> Floats:
    """Return a prior scale per grid node, from the same formula at every resolution.

    A node with many rows is well determined under any prior, and a narrower prior speeds up convergence.
    """
    return 1 / np.sqrt(1 + column_sums / _WELL_DETERMINED_ROWS)


def _fit_coordinates(context: CoderContext, key: GridKey, batch: TrainingSetBatch) -> list[Feature]:
    return fit_ridge_features(
        "coordinates", context, key, batch, f"{key.latitude}_{key.longitude}_place", RidgePrior(_compute_prior_scales)
    )


COORDINATES = Coder(
    "coordinates",
    _list_coordinate_pairs,
    _fit_coordinates,
    SUPERVISED_KINDS,
    source_scope="several",
    signed=True,
    needs_rows=True,
    setting_names=("coordinates",),
)
