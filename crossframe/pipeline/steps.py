"""The steps of a design. `sequence.py` gives their order.

A step takes a `Workspace` first, and returns a `Ref` or a dataclass of them. The flows cache a step by its other
arguments, and narrow its settings to the annotated group: annotate the smallest group that the step reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from crossframe.coders.base import TrainingSetBatch
from crossframe.modelling.data import ModelData, build_model_data
from crossframe.modelling.fit import FoldFit, combine_folds, fit_fold
from crossframe.pipeline.alignment import FixedColumn, add_fixed_column_tasks
from crossframe.pipeline.audit import audit_features, describe_audit
from crossframe.pipeline.fit import FitTask, fit_batch, join_batches, list_fit_tasks, make_fold_batches
from crossframe.pipeline.score import Scores, score_features
from crossframe.pipeline.select import Selection, select_columns
from crossframe.pipeline.workspace import ContextRefs, Ref, Workspace
from crossframe.plan.features import Feature
from crossframe.prediction.ensemble import Ensemble
from crossframe.settings import FitSettings, ModelSettings, OutputSettings
from crossframe.splits.folds import Folds, SplitChoice
from crossframe.splits.splitters import Split
from crossframe.table.encoded import EncodedTable
from crossframe.table.hashing import Sketch
from crossframe.table.schema_inference import TableSpec
from crossframe.training.baseline_hazard import BaselineHazard
from crossframe.training.summary import Summary, build_sketch, summarize_table

# The name of the batch that holds every training set, when the folds are not fitted separately.
_SINGLE_BATCH = "all-training-sets"
_FOLD_PREFIX = "fold-"


@dataclass(frozen=True)
class SplitRefs:
    folds: Ref[Folds]
    split_choice: Ref[SplitChoice]


@dataclass(frozen=True)
class FitTaskRefs:
    fit_tasks: Ref[Sequence[FitTask]]
    batch_names: Ref[Sequence[str]]


@dataclass(frozen=True)
class ScoreRefs:
    features: Ref[Sequence[Feature]]
    scores: Ref[Scores]


@dataclass(frozen=True)
class AuditRefs:
    leak_causes: Ref[Sequence[str]]
    description: Ref[str]


@dataclass(frozen=True)
class ModelDataRefs:
    data: Ref[ModelData]
    fold_names: Ref[Sequence[str]]


def split_table(workspace: Workspace, spec: Ref[TableSpec], table: Ref[EncodedTable], split: Split) -> SplitRefs:
    split_result = split.assign_folds(workspace.load(table), workspace.load(spec))
    return SplitRefs(workspace.save(split_result.folds), workspace.save(split_result.choice))


def fit_baseline(workspace: Workspace, table: Ref[EncodedTable], folds: Ref[Folds]) -> Ref[BaselineHazard]:
    return workspace.save(BaselineHazard.from_table(workspace.load(table), workspace.load(folds)))


def apply_baseline(
    workspace: Workspace, baseline: Ref[BaselineHazard], table: Ref[EncodedTable], folds: Ref[Folds]
) -> Ref[EncodedTable]:
    return workspace.save(workspace.load(baseline).apply_exposure(workspace.load(table), workspace.load(folds)))


def summarize_full_table(
    workspace: Workspace,
    spec: Ref[TableSpec],
    table: Ref[EncodedTable],
    folds: Ref[Folds],
    with_squares: bool,
    sketch: Sketch | None,
) -> Ref[Summary]:
    """Compute the per-fold sums. `sketch` is built here if it is None."""
    encoded_table, table_spec = workspace.load(table), workspace.load(spec)
    if sketch is None:
        sketch = build_sketch(encoded_table, table_spec)
    return workspace.save(summarize_table(encoded_table, workspace.load(folds), table_spec, with_squares, sketch))


def choose_coders(
    workspace: Workspace,
    refs: ContextRefs,
    settings: FitSettings,
    fixed_columns: Ref[Sequence[FixedColumn]],
    by_fold: bool,
) -> FitTaskRefs:
    """List the fit tasks, and name the batches of training sets: one per fold if `by_fold`, otherwise one in all."""
    context = workspace.load_context(refs, settings)
    fit_tasks = list_fit_tasks(context)
    if columns := workspace.load(fixed_columns):
        fit_tasks = add_fixed_column_tasks(context, fit_tasks, columns)
    batch_names = list(make_fold_batches(context)) if by_fold else [_SINGLE_BATCH]
    return FitTaskRefs(workspace.save(fit_tasks), workspace.save(batch_names))


def fit_coders(
    workspace: Workspace, batch_name: str, refs: ContextRefs, settings: FitSettings, fit_tasks: Ref[Sequence[FitTask]]
) -> Ref[Sequence[Feature]]:
    context = workspace.load_context(refs, settings)
    if batch_name == _SINGLE_BATCH:
        batch = TrainingSetBatch.from_context(context)
    else:
        batch = make_fold_batches(context)[batch_name]
    return workspace.save(fit_batch(context, workspace.load(fit_tasks), batch))


def score_fitted_features(
    workspace: Workspace,
    refs: ContextRefs,
    settings: FitSettings,
    batch_features: list[Ref[Sequence[Feature]]],
    by_fold: bool,
) -> ScoreRefs:
    """Join the batches' features if they were fitted `by_fold`, and score them."""
    context = workspace.load_context(refs, settings)
    batches = [workspace.load(ref) for ref in batch_features]
    features = join_batches(context, batches) if by_fold else batches[0]
    return ScoreRefs(workspace.save(features), workspace.save(score_features(context, features)))


def run_leak_audit(
    workspace: Workspace,
    refs: ContextRefs,
    settings: FitSettings,
    fit_tasks: Ref[Sequence[FitTask]],
    features: Ref[Sequence[Feature]],
) -> AuditRefs:
    context = workspace.load_context(refs, settings)
    fitted_features = workspace.load(features)
    leak_causes = audit_features(context, workspace.load(fit_tasks), fitted_features)
    description = describe_audit(context, fitted_features, leak_causes)
    return AuditRefs(workspace.save(leak_causes), workspace.save(description))


def choose_columns(
    workspace: Workspace,
    refs: ContextRefs,
    settings: FitSettings,
    scored: ScoreRefs,
    leak_causes: Ref[Sequence[str]],
    keep: tuple[str, ...],
    output_settings: OutputSettings,
    fixed_columns: Ref[Sequence[FixedColumn]],
) -> Ref[Selection]:
    selection = select_columns(
        workspace.load_context(refs, settings),
        workspace.load(scored.features),
        workspace.load(scored.scores),
        workspace.load(leak_causes),
        keep,
        output_settings,
        workspace.load(fixed_columns),
    )
    return workspace.save(selection)


def assemble_model_data(
    workspace: Workspace,
    refs: ContextRefs,
    settings: FitSettings,
    features: Ref[Sequence[Feature]],
    selection: Ref[Selection],
    seed: int,
) -> ModelDataRefs:
    selected = workspace.load(selection)
    output_features = selected.get_output_features(workspace.load(features))
    data = build_model_data(
        workspace.load_context(refs, settings), output_features, selected.score_frame, selected.plan.dtype, seed
    )
    fold_names = [f"{_FOLD_PREFIX}{fold + 1}" for fold in range(len(data.train_masks))]
    return ModelDataRefs(workspace.save(data), workspace.save(fold_names))


def fit_model_fold(workspace: Workspace, fold_name: str, data: Ref[ModelData], settings: ModelSettings) -> Ref[FoldFit]:
    return workspace.save(fit_fold(workspace.load(data), settings, int(fold_name.removeprefix(_FOLD_PREFIX)) - 1))


def combine_model_folds(
    workspace: Workspace, data: Ref[ModelData], settings: ModelSettings, fits: list[Ref[FoldFit]]
) -> Ref[Ensemble]:
    return workspace.save(combine_folds(workspace.load(data), settings, [workspace.load(fit) for fit in fits]))
