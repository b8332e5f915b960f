"""The engine's steps as cached tasks, with the logging and the contracts that only the flows apply."""

from collections.abc import Callable
from typing import Any

from prefect import get_run_logger

from crossframe import schemas
from crossframe.errors import CrossframeError
from crossframe.pipeline import steps
from crossframe.pipeline.select import Selection
from crossframe.pipeline.workspace import Ref
from crossframe.prediction.ensemble import Ensemble
from crossframe.prediction.model import describe_model
from crossframe.tasks.cache import Cache
from crossframe.tasks.decorators import Step, cached_task
from crossframe.utils.data_warnings import WarningCode


def _check_folds(cache: Cache, result: steps.SplitRefs) -> None:
    folds = cache.load(result.folds)
    fold_plan = schemas.build_fold_plan(folds)
    schemas.validate_frame(fold_plan, schemas.FOLD_PLAN_SCHEMA)
    row_counts = fold_plan["rows"]
    get_run_logger().info("Made %d folds of %d to %d rows.", folds.count, row_counts.min(), row_counts.max())


def _log_coders(cache: Cache, result: steps.FitTaskRefs) -> None:
    coder_names = [fit_task.coder for fit_task in cache.load(result.fit_tasks)]
    get_run_logger().info("Fitting %d coders: %s.", len(coder_names), ", ".join(dict.fromkeys(coder_names)))


def _log_audit(cache: Cache, result: steps.AuditRefs) -> None:
    get_run_logger().info("Leak audit: %s", cache.load(result.description))


def _check_selection(cache: Cache, result: Ref[Selection]) -> None:
    selection = cache.load(result)
    for warning in selection.warnings:
        if warning.code == WarningCode.EMPTY_OUTPUT:  # An empty plan must never be promoted.
            raise CrossframeError(f"{warning.message} Nothing was published.")
    schemas.validate_frame(selection.score_frame, schemas.SCORE_FRAME_SCHEMA)


def _log_model(cache: Cache, result: Ref[Ensemble]) -> None:
    get_run_logger().info("Model: %s.", describe_model(cache.load(result).summary))


STEP_TASKS: dict[Callable[..., Any], Step[..., Any]] = {
    steps.split_table: cached_task("split", _check_folds)(steps.split_table),
    steps.fit_baseline: cached_task("fit-baseline")(steps.fit_baseline),
    steps.apply_baseline: cached_task("apply-baseline")(steps.apply_baseline),
    steps.summarize_full_table: cached_task("summarise")(steps.summarize_full_table),
    steps.choose_coders: cached_task("choose-coders", _log_coders)(steps.choose_coders),
    steps.fit_coders: cached_task("fit")(steps.fit_coders),
    steps.score_fitted_features: cached_task("score")(steps.score_fitted_features),
    steps.run_leak_audit: cached_task("audit", _log_audit)(steps.run_leak_audit),
    steps.choose_columns: cached_task("choose-columns", _check_selection)(steps.choose_columns),
    steps.assemble_model_data: cached_task("assemble-model-data")(steps.assemble_model_data),
    steps.fit_model_fold: cached_task("fit-model")(steps.fit_model_fold),
    steps.combine_model_folds: cached_task("blend-model", _log_model)(steps.combine_model_folds),
}
