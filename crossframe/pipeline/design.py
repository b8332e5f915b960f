"""`design`: run the step sequence in memory, and assemble its result."""

import logging
import warnings
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from crossframe.errors import CrossframeWarning
from crossframe.keywords import add_field_keywords, merge_settings
from crossframe.pipeline.executor import MemoryExecutor
from crossframe.pipeline.manifest import describe_design, describe_labels
from crossframe.pipeline.maturity import drop_immature_rows
from crossframe.pipeline.result import Result
from crossframe.pipeline.select import Selection
from crossframe.pipeline.sequence import encode_table, fit_and_select, split_and_summarize
from crossframe.plan.backends.arrays import assemble_features
from crossframe.prediction.ensemble import Ensemble
from crossframe.prediction.model import Model, describe_model
from crossframe.report.diagnostics import DesignDiagnostics
from crossframe.report.effects.table import build_effect_tables
from crossframe.settings import Settings
from crossframe.splits.auto_split import create_split
from crossframe.splits.cross_validation import CrossValidation
from crossframe.splits.folds import SplitResult
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.roles import format_roles
from crossframe.table.schema_inference import parse_training_frame
from crossframe.training.context import FitContext

log = logging.getLogger("crossframe")


@add_field_keywords(Settings)
def design(frame: Any, outcome: Any = None, *, settings: Settings | None = None, **keywords: Any) -> Result:
    """Design a treatment for a table.

    Train on `result.cross_frame`, where each row is encoded by coders fitted on other folds. Use `result.plan` for
    new data only: on the training rows its values differ from the cross-frame's, and leak the outcome.

    Parameters
    ----------
    frame : pandas, Polars or Arrow table
        The training rows. Those whose outcome is missing or immature are left out of the cross-frame.
    outcome : str or list of str, optional
        The column to predict, or several numeric ones. Without one, the treatment uses no outcome.
    settings : Settings, optional
        Base settings, which the keywords override.
    {fields}

    Returns
    -------
    Result
        The cross-frame, the score frame, the plan and any model.

    Raises
    ------
    CrossframeError
        If the table or the settings cannot be used. The message names the column, the value and the remedy.
    LeakError
        If the audit finds that the split leaks the outcome.

    Examples
    --------
    >>> import pandas as pd, crossframe as cf
    >>> sales = pd.DataFrame({"shop": ["a", "b"] * 20, "spend": [10.5, 30, 12, 28, 11, 29, 13, 31] * 5})
    >>> result = cf.design(sales, outcome="spend", coders=["impact", "indicator"])
    >>> list(result.cross_frame)
    ['shop_impact', 'shop_is_a', 'shop_is_b']
    >>> result.score_frame["recommended"].tolist()
    [True, True, True]
    """
    settings = merge_settings(settings, outcome, keywords)
    source, maturity = drop_immature_rows(parse_training_frame(FrameAdapter(frame), settings), settings)
    labels = describe_labels(maturity, source.n_rows)
    if labels:
        log.info("%s", labels["description"])
    split = create_split(settings)
    spec, table = encode_table(source, settings, split.keeps_groups)

    executor = MemoryExecutor()
    workspace = executor.workspace
    refs = split_and_summarize(executor, workspace.save(spec), workspace.save(table), split, settings)
    design_refs = fit_and_select(executor, refs, settings, fixed_columns=workspace.save(()))
    context = workspace.load_context(refs, settings)
    selection = workspace.load(design_refs.selection)

    log.info("Split: %s", selection.split)
    log.info("Roles: %s", format_roles(selection.plan.roles))
    if selection.safeguards:
        log.info("%s", selection.safeguards)
    ensemble = workspace.load(design_refs.ensemble) if design_refs.ensemble else None
    if ensemble:
        log.info("Model: %s.", describe_model(ensemble.summary))
    for warning in selection.warnings:
        warnings.warn(warning.message, CrossframeWarning, stacklevel=2)
    features = selection.get_output_features(workspace.load(design_refs.features))
    derived_columns = assemble_features(features, context.index, context.oof_set_index, settings.dtype, settings.sparse)
    return Result(
        source.build_output(derived_columns, settings.keep),
        selection.score_frame,
        selection.plan,
        selection.dropped,
        selection.split,
        CrossValidation(context.folds.fold, context.folds.train_fold_mask),
        source.source_rows,
        Model(selection.plan, ensemble) if ensemble else None,
        selection.drop_column_importance,
        _make_lazy_diagnostics(
            context, selection, settings, workspace.load(design_refs.audit_description), labels, ensemble
        ),
    )


def _make_lazy_diagnostics(
    context: FitContext,
    selection: Selection,
    settings: Settings,
    audit_description: str,
    labels: dict[str, Any] | None,
    ensemble: Ensemble | None,
) -> Callable[[], DesignDiagnostics]:
    """Defer the effects, which most callers never use. The closure holds the context's inputs, not its caches."""
    spec, summary, plan = context.spec, context.summary, selection.plan
    table = context.table.copy_views()
    split_result = SplitResult(context.folds, context.split_choice)
    created = datetime.now(UTC)

    def compute_diagnostics() -> DesignDiagnostics:
        fit_context = FitContext(spec, summary, table, split_result, settings)
        tables = build_effect_tables(fit_context, plan, selection.drop_column_importance)
        manifest = describe_design(
            selection, settings, audit_description, "a table in memory", created, labels, ensemble
        )
        return DesignDiagnostics(plan.training_rows, plan.columns, selection.score_frame, manifest, **tables)

    return compute_diagnostics
