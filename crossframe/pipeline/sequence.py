"""The order of a design's steps, for `design` and the flows alike.

A design is `encode_table`, `split_and_summarize`, then `fit_and_select`. For partitioned data, the flows replace the
first two with the functions in `partitions.py`. Each caller then assembles the cross-frame, in memory or into files.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from crossframe.coders.registry import needs_squares
from crossframe.pipeline import steps
from crossframe.pipeline.alignment import FixedColumn
from crossframe.pipeline.executor import Executor
from crossframe.pipeline.fit import count_min_features, resolve_coders
from crossframe.pipeline.select import Selection
from crossframe.pipeline.workspace import ContextRefs, Ref
from crossframe.plan.backends.arrays import check_output_size
from crossframe.plan.features import Feature
from crossframe.prediction.ensemble import Ensemble
from crossframe.settings import ColumnSettings, Settings
from crossframe.splits.splitters import Split
from crossframe.table.encoded import EncodedTable, encode_frame
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.schema_inference import TableSpec, infer_table_spec, scan_table
from crossframe.training.summary import build_sketch
from crossframe.utils.parallel import run_parallel_pair


@dataclass(frozen=True)
class DesignRefs:
    """The results of `fit_and_select`. `features` includes those that `selection` prunes."""

    features: Ref[Sequence[Feature]]
    selection: Ref[Selection]
    audit_description: Ref[str]
    ensemble: Ref[Ensemble] | None


def encode_table(
    frame: FrameAdapter, settings: ColumnSettings, hold_out_groups: bool
) -> tuple[TableSpec, EncodedTable]:
    """Infer the spec of an unpartitioned table, and encode the table with it."""
    spec = infer_table_spec([scan_table(frame, settings)], settings)
    return spec, encode_frame(frame, spec, settings, hold_out_groups)


def check_table(frame: FrameAdapter, settings: Settings, split: Split) -> None:
    """Raise any error that encoding, the coders' settings or the split would raise, without fitting anything."""
    spec, table = encode_table(frame, settings, split.keeps_groups)
    resolve_coders(spec, settings)
    split.assign_folds(table, spec)


def split_and_summarize(
    executor: Executor, spec: Ref[TableSpec], table: Ref[EncodedTable], split: Split, settings: Settings
) -> ContextRefs:
    """Assign the folds of an unpartitioned table, apply any baseline hazard, and compute the per-fold sums."""
    table_spec = executor.workspace.load(spec)

    def run_split() -> steps.SplitRefs:
        return executor.run_step(steps.split_table, spec, table, split)

    if executor.is_in_memory:  # The sketch does not depend on the folds, so it is built concurrently.
        encoded_table = executor.workspace.load(table)
        split_refs, sketch = run_parallel_pair(
            run_split, lambda: build_sketch(encoded_table, table_spec), encoded_table.n_rows
        )
    else:
        split_refs, sketch = run_split(), None
    folds = split_refs.folds
    if settings.duration is not None:
        baseline = executor.run_step(steps.fit_baseline, table, folds)
        table = executor.run_step(steps.apply_baseline, baseline, table, folds)
    with_squares = needs_squares(settings, table_spec.outcome.kind)
    summary = executor.run_step(steps.summarize_full_table, spec, table, folds, with_squares, sketch)
    return ContextRefs(spec, summary, table, folds, split_refs.split_choice)


def fit_and_select(
    executor: Executor, refs: ContextRefs, settings: Settings, fixed_columns: Ref[Sequence[FixedColumn]]
) -> DesignRefs:
    """Choose the coders, fit them on each training set, score and audit the features, select, and fit any model."""
    workspace = executor.workspace
    by_fold = not executor.is_in_memory
    coders = executor.run_step(steps.choose_coders, refs, settings, fixed_columns, by_fold)
    if executor.is_in_memory and not settings.prune:  # Reject an oversized cross-frame before the costly fit.
        context = workspace.load_context(refs, settings)
        check_output_size(context.table.n_rows, count_min_features(context, workspace.load(coders.fit_tasks)))

    executor.report_progress(30, "Fitting the folds")
    batch_names = workspace.load(coders.batch_names)
    batch_features = executor.run_batches(steps.fit_coders, batch_names, refs, settings, coders.fit_tasks)
    if executor.is_in_memory and not (settings.prune or settings.sparse):
        check_output_size(workspace.load(refs.table).n_rows, len(workspace.load(batch_features[0])))

    executor.report_progress(60, "Scoring and auditing")
    scored = executor.run_step(steps.score_fitted_features, refs, settings, batch_features, by_fold)
    audit = executor.run_step(steps.run_leak_audit, refs, settings, coders.fit_tasks, scored.features)
    selection = executor.run_step(
        steps.choose_columns, refs, settings, scored, audit.leak_causes, settings.keep, settings, fixed_columns
    )
    ensemble = None
    if settings.model is not None:
        executor.report_progress(65, "Fitting the model")
        data = executor.run_step(steps.assemble_model_data, refs, settings, scored.features, selection, settings.seed)
        fits = executor.run_batches(steps.fit_model_fold, workspace.load(data.fold_names), data.data, settings)
        ensemble = executor.run_step(steps.combine_model_folds, data.data, settings, fits)
    return DesignRefs(scored.features, selection, audit.description, ensemble)
