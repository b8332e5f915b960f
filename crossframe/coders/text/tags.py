"""The tags coder: ridge regression on a row's tags, plus the tag count and an indicator per frequent tag."""

import numpy as np

from crossframe.coders.base import Coder, TrainingSetBatch, get_source_columns
from crossframe.coders.text.sparse_effects import RidgePrior, fit_ridge_features
from crossframe.plan.bases import BasisKey, TokenBasis
from crossframe.plan.features import Feature, Lookup
from crossframe.training.coder_context import CoderContext

_MAX_INDICATORS = 50


def _list_tag_bases(context: CoderContext) -> list[BasisKey]:
    keys = [BasisKey("tags", name) for name in context.text_detector.tag_separators]
    return [key for key in keys if context.get_basis(key).size]


def _fit_tags(context: CoderContext, key: BasisKey, batch: TrainingSetBatch) -> list[Feature]:
    basis = context.get_basis(key)
    assert isinstance(basis, TokenBasis)
    weights = context.row_stats.row_weight[0]
    matrix_row_weights = np.bincount(context.index.get_buckets(key), weights).astype(np.float64)
    frequencies = context.index.get_design_matrix(key).sum_by_bucket(matrix_row_weights) / weights.sum()
    is_frequent = (
        (frequencies >= context.settings.min_fraction * (1 - 1e-12)) & (frequencies > 0) & (frequencies < 1 - 1e-12)
    )
    indicator_count = min(int(is_frequent.sum()), _MAX_INDICATORS)
    indicator_buckets = np.argsort(-np.round(frequencies * is_frequent, 12), kind="stable")[:indicator_count]
    tables = {"count": np.ones((1, basis.size))}
    for bucket in sorted(indicator_buckets.tolist(), key=basis.tokens.__getitem__):
        tables[f"has_{basis.tokens[bucket].strip()}"] = np.eye(1, basis.size, bucket)
    return fit_ridge_features("tags", context, key, batch, f"{key.input}_tags", RidgePrior()) + [
        Feature(f"{key.input}_{suffix}", get_source_columns(context, key), "tags", (Lookup(key, table),))
        for suffix, table in tables.items()
    ]


TAGS = Coder("tags", _list_tag_bases, _fit_tags, signed=True, needs_rows=True, setting_names=("tags", "min_fraction"))
