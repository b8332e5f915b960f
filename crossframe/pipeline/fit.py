"""Fit every coder for a batch of training sets, and merge batches that were fitted separately."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from crossframe import limits
from crossframe.coders.additive.joint_model import JointFit, JointStart, fit_joint_models
from crossframe.coders.base import Coder, CoderInput, JointModelReader, TrainingSetBatch
from crossframe.coders.monotone import apply_monotone_constraint
from crossframe.coders.registry import select_coders
from crossframe.errors import CrossframeError
from crossframe.pipeline.scale import scale_feature
from crossframe.pipeline.search import run_searches
from crossframe.plan.features import Feature, sort_terms, stack_terms
from crossframe.settings import FitSettings
from crossframe.table.schema_inference import TableSpec, require_inputs
from crossframe.training.context import FitContext
from crossframe.utils.parallel import limit_blas_threads, map_parallel, run_parallel_pair

_MAX_BATCHES = 20


@dataclass(frozen=True)
class FitTask:
    """A coder's name and its input.

    The first task that reads the joint model carries `joint_start` for all such tasks, so that it is serialized once.
    """

    coder: str
    coder_input: CoderInput
    joint_start: JointStart | None = field(default=None, compare=False, repr=False)


def resolve_coders(spec: TableSpec, settings: FitSettings) -> dict[str, Coder[Any]]:
    """Validate `settings` against the columns and the outcome, and return the selected coders."""
    require_inputs(spec, [name for pair in settings.pairs for name in pair], "pairs")
    require_inputs(spec, [name for pair in settings.coordinates for name in pair], "coordinates", "numeric")
    require_inputs(spec, list(settings.text), "text", "text")
    require_inputs(spec, list(settings.tags), "tags", "text")
    require_inputs(spec, list(settings.monotone), "monotone", "numeric")
    require_inputs(spec, list(settings.impute) if isinstance(settings.impute, dict) else [], "impute", "numeric")
    return select_coders(settings, spec.outcome.kind)


def get_usable_coders(context: FitContext) -> dict[str, Coder[Any]]:
    coders = resolve_coders(context.spec, context.settings).items()
    return {
        name: coder
        for name, coder in coders
        if not (coder.depends_on_sample_size and context.screen.excludes_size_dependent_coders)
    }


def list_fit_tasks(context: FitContext) -> list[FitTask]:
    """Return a task for each coder and each of its inputs, in output order: by column, then by coder."""
    settings, folds = context.settings, context.folds
    if not context.summary.totals.sums.counts.sum():
        raise CrossframeError("Every row has a weight of zero or is held out. Give some rows a positive weight.")
    if settings.custom_coders and folds.leave_one_out:
        hint = "Each fold refits the coder: use another split."
        limits.check_limit(len(folds.fold), limits.MAX_CUSTOM_CODER_FOLDS, "folds with custom coders", hint)
    coders = get_usable_coders(context)
    with limit_blas_threads():
        inputs = {name: list(coder.list_inputs(context)) for name, coder in coders.items()}
        readers = _get_joint_model_readers({name: coder for name, coder in coders.items() if inputs[name]})
        searches = {  # In reverse, so that the longest search starts first.
            name: coder.search
            for name, coder in reversed(coders.items())
            if coder.search and coder.search.is_enabled(context)
        }
        results = run_searches(context, searches, list(readers.values()))
    tasks = [
        FitTask(name, coder_input) for name in coders for coder_input in (*inputs[name], *results.inputs.get(name, ()))
    ]
    input_indices = {name: index for index, name in enumerate(context.inputs)}

    def get_sort_key(task: FitTask) -> int:
        is_single_source = coders[task.coder].source_scope == "one"
        return input_indices[task.coder_input.inputs[0]] if is_single_source else len(input_indices)

    tasks.sort(key=get_sort_key)
    if readers:
        index = next(index for index, task in enumerate(tasks) if task.coder in readers)
        tasks[index] = replace(tasks[index], joint_start=results.joint_start)
    return tasks


def repeat_joint_search(context: FitContext, tasks: Sequence[FitTask]) -> list[FitTask]:
    """Return `tasks` with a `joint_start` fitted on `context`, whose outcome differs from the one that listed them."""
    coders = select_coders(context.settings, context.spec.outcome.kind)
    readers = _get_joint_model_readers({task.coder: coders[task.coder] for task in tasks})
    with limit_blas_threads():
        start = run_searches(context, {}, list(readers.values())).joint_start
    return [replace(task, joint_start=start) if task.coder in readers else task for task in tasks]


def _get_joint_model_readers(coders: dict[str, Coder[Any]]) -> dict[str, JointModelReader]:
    return {name: coder.fit for name, coder in coders.items() if isinstance(coder.fit, JointModelReader)}


def fit_batch(context: FitContext, tasks: Sequence[FitTask], batch: TrainingSetBatch) -> list[Feature]:
    """Return the features of `tasks`, in order, fitted on the training sets of `batch`."""
    features = fit_features_by_task(context, tasks, batch)
    return [feature for task in tasks for feature in features.get(task, ())]


def fit_features_by_task(
    context: FitContext, tasks: Sequence[FitTask], batch: TrainingSetBatch
) -> dict[FitTask, list[Feature]]:
    """Fit each task. Tasks whose result is the same in every training set run only in the batch of the plan's set."""
    coders = select_coders(context.settings, context.spec.outcome.kind)
    if not context.settings.scale and len(context.folds.training_sets.masks) - 1 not in batch.training_set_indices:
        tasks = [task for task in tasks if coders[task.coder].per_fit]
    readers, row_count = _get_joint_model_readers(coders), context.summary.n_rows

    def fit_task(task: FitTask, joint_fits: Sequence[JointFit] = ()) -> list[Feature]:
        fit = coders[task.coder].fit
        if isinstance(fit, JointModelReader):
            tables = [joint.tables_with_weak_terms if fit.includes_weak_terms else joint.tables for joint in joint_fits]
            features = fit.build_features(context, task.coder_input, tables)
        else:
            features = fit(context, task.coder_input, batch)
        features = [_sort_terms(apply_monotone_constraint(context, feature, batch)) for feature in features]
        return [scale_feature(context, feature, batch) for feature in features] if context.settings.scale else features

    def fit_joint_tasks() -> list[list[Feature]]:
        if not joint_tasks:
            return []
        start = next(task.joint_start for task in joint_tasks if task.joint_start is not None)
        includes_weak_terms = any(readers[task.coder].includes_weak_terms for task in joint_tasks)
        joint_fits = fit_joint_models(context, start, batch, includes_weak_terms)
        return map_parallel(lambda task: fit_task(task, joint_fits), joint_tasks, row_count)

    joint_tasks = [task for task in tasks if task.coder in readers]
    # In reverse, so that the longest tasks start first.
    threaded_tasks = [task for task in reversed(tasks) if coders[task.coder].trusted and task.coder not in readers]
    with limit_blas_threads():
        joint_features, threaded_features = run_parallel_pair(
            fit_joint_tasks, lambda: map_parallel(fit_task, threaded_tasks, row_count), row_count
        )
    features = dict(zip(joint_tasks + threaded_tasks, joint_features + threaded_features, strict=True))
    # Custom coders run sequentially, since they need not be thread-safe.
    return features | {task: fit_task(task) for task in tasks if task not in features}


def _sort_terms(feature: Feature) -> Feature:
    """Sort a multi-term feature's terms into the order that `join_batches` gives."""
    if not feature.per_fit or len(feature.terms) == 1:
        return feature
    return replace(feature, terms=sort_terms(feature.terms))


def make_fold_batches(context: FitContext) -> dict[str, TrainingSetBatch]:
    """Partition the training sets into batches by fold. The keys are the names of the batches' task runs."""
    folds, training_sets = context.folds, context.folds.training_sets
    plan_set_index = len(training_sets.masks) - 1
    no_rows = np.empty(0, np.intp)
    batches = {"all-rows": TrainingSetBatch(np.array([plan_set_index]), no_rows)}
    unassigned_indices = set(range(plan_set_index))
    for fold_indices in np.array_split(np.arange(folds.count), min(folds.count, _MAX_BATCHES)):
        required_indices = {
            *training_sets.oof_set_index[fold_indices].tolist(),
            *training_sets.prequential_set_index[fold_indices].tolist(),
        }
        set_indices = sorted(unassigned_indices & required_indices)
        unassigned_indices -= required_indices
        left_out_rows = np.flatnonzero(np.isin(folds.fold, fold_indices)) if folds.leave_one_out else no_rows
        first_fold, last_fold = fold_indices[0] + 1, fold_indices[-1] + 1
        name = f"fold-{first_fold}" if first_fold == last_fold else f"folds-{first_fold}-to-{last_fold}"
        if set_indices:
            batches[name] = TrainingSetBatch(np.array(set_indices), left_out_rows)
    return batches


def join_batches(context: FitContext, features_by_batch: Sequence[Sequence[Feature]]) -> list[Feature]:
    """Merge the features fitted on `make_fold_batches` into those of a single batch of all training sets."""
    batches = list(make_fold_batches(context).values())
    set_count = len(context.folds.training_sets.masks)
    set_indices = [batch.training_set_indices for batch in batches]

    def merge_feature(batch_fits: tuple[Feature, ...]) -> Feature:
        feature = batch_fits[0]
        if feature.per_fit:
            feature = replace(feature, terms=stack_terms([fit.terms for fit in batch_fits], set_indices, set_count))
        if scalings := [fit.scaling for fit in batch_fits if fit.scaling is not None]:
            feature = replace(feature, scaling=np.concatenate(scalings)[np.argsort(np.concatenate(set_indices))])
        if row_values := [fit.leave_one_out_values for fit in batch_fits if fit.leave_one_out_values is not None]:
            order = np.argsort(np.concatenate([batch.left_out_rows for batch in batches]))
            feature = replace(feature, leave_one_out_values=np.concatenate(row_values)[order])
        return feature

    cross_fitted_features = (
        [feature for feature in features if feature.is_cross_fitted] for features in features_by_batch
    )
    merged_features = iter(
        map_parallel(merge_feature, zip(*cross_fitted_features, strict=True), context.summary.n_rows)
    )
    return [next(merged_features) if feature.is_cross_fitted else feature for feature in features_by_batch[0]]


def count_min_features(context: FitContext, tasks: Sequence[FitTask]) -> int:
    """Return a lower bound on the features of `tasks`: a target encoding per target, and the numeric inputs."""
    coders = select_coders(context.settings, context.spec.outcome.kind)
    signed_count = sum(coders[task.coder].signed for task in tasks)
    return len(context.table.outcome) * signed_count + sum(coders[task.coder].keeps_name for task in tasks)
