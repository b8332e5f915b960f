"""The trend coder: the period effect, adjusted for the other inputs, and its forecast for later rows."""

from crossframe.coders.base import SUPERVISED_KINDS, Coder, TrainingSetBatch, get_source_columns, make_target_names
from crossframe.plan.bases import BasisKey
from crossframe.plan.features import Feature, Lookup
from crossframe.training.coder_context import CoderContext


def _list_period_bases(context: CoderContext) -> list[BasisKey]:
    return [] if context.period_effect is None else [context.period_effect.key]


def _fit_trend(context: CoderContext, key: BasisKey, batch: TrainingSetBatch) -> list[Feature]:
    assert context.period_effect is not None
    tables = context.period_effect.compute_link_tables(batch.get_masks(context))
    columns = get_source_columns(context, key)
    names = make_target_names(context, f"{columns[0]}_trend")
    return [
        Feature(name, columns, "trend", (Lookup(key, table),), target, per_fit=True)
        for target, (name, table) in enumerate(zip(names, tables, strict=True))
    ]


TREND = Coder("trend", _list_period_bases, _fit_trend, SUPERVISED_KINDS, needs_rows=True)
