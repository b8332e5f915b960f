"""The resources of a flow run: its lease, cache and workers, progress reporting and error reporting."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from typing import Any
from uuid import UUID

import httpx
from prefect import get_run_logger
from prefect.futures import wait
from prefect.runtime import flow_run
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from crossframe.errors import CrossframeError, DatabaseUnavailableError, LeakError
from crossframe.flows.connection import progress_logger, wait_for_task_run_history
from crossframe.io import paths
from crossframe.io.leases import acquire_lease, get_rows_directory, get_scratch_path
from crossframe.io.partitions import Partition
from crossframe.options import RunOptions, check_plan_name
from crossframe.registry.writable import WritableStore
from crossframe.schemas import ValidationFailed
from crossframe.tasks import artifacts, events
from crossframe.tasks.cache import Cache
from crossframe.tasks.client import get_configured_url, is_in_flow_run
from crossframe.tasks.decorators import Call, register_task_run
from crossframe.tasks.prefect_internals import ConnectedProcessPoolTaskRunner
from crossframe.tasks.status_artifact import show_status
from crossframe.utils.parallel import map_parallel

# Once a step has more calls than this, recording a task run for each cache hit costs more than the new work.
_MAX_RECORDED_CACHE_HITS = 21


class Run:
    """One flow run's store, cache and workers."""

    def __init__(self, name: str, store: WritableStore, options: RunOptions, lease: str, exit_stack: ExitStack) -> None:
        self.name = name
        self.options = options
        self.store = store
        self.lease = lease
        self.cache = Cache(store.root)
        self.scratch_directory = get_rows_directory(store.root, lease)
        self.exit_stack = exit_stack
        self._runner: TaskRunner[Any] | None = None
        self._progress_artifact_id: UUID | None = None
        self._max_call_count = 0
        self._background_futures: list[Future[Any]] = []
        self._background_executor = exit_stack.enter_context(ThreadPoolExecutor(1))

    def map_calls[Returned](self, calls: Mapping[str, Call[Returned]]) -> list[Returned]:
        """Run `calls` on the workers, each as a task run named by its key. Return the results in order.

        `Task.map` would use the runner that the flow was defined with, not `options.runner`.
        """
        cached = self._find_cache_hits(calls)
        self._runner = self._runner or self.exit_stack.enter_context(_create_task_runner(self.options))
        futures = {
            name: self._runner.submit(call.step.with_options(task_run_name=name), call.arguments, dependencies={})
            for name, call in calls.items()
            if name not in cached
        }
        for future in futures.values():
            register_task_run(future.task_run_id)
        wait(list(futures.values()))
        return [cached[name] if name in cached else futures[name].result() for name in calls]

    def _find_cache_hits[Returned](self, calls: Mapping[str, Call[Returned]]) -> dict[str, Returned]:
        self._max_call_count = max(self._max_call_count, len(calls))
        step = next(iter(calls.values())).step
        if self._max_call_count <= _MAX_RECORDED_CACHE_HITS or step.find_cached is None:
            return {}
        results = map_parallel(Call.find_cached, calls.values())
        hits = {name: result for name, result in zip(calls, results, strict=True) if result is not None}
        get_run_logger().info("%s: %d of %d are cached.", step.name, len(hits), len(calls))
        return hits

    def submit_background[**Arguments, Returned](
        self, function: Callable[Arguments, Returned], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Returned]:
        """Queue `function` on the background thread. The run waits for it before ending, and re-raises its error."""
        previous_futures = self._background_futures[-1:]

        def run_after_previous() -> Returned:
            for future in previous_futures:  # Fail fast: with the server down, each job would time out in turn.
                future.result()
            return function(*args, **kwargs)

        future = self._background_executor.submit(copy_context().run, run_after_previous)
        self._background_futures.append(future)
        return future

    def submit_report[**Arguments](
        self, function: Callable[Arguments, Any], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        """Queue a background job that only reports to the server."""
        self.submit_background(function, *args, **kwargs)

    def wait_for_background(self) -> None:
        for future in self._background_futures:
            future.result()

    def submit_registry_updates(self) -> None:
        """Publish in the background. An HTTP error is only logged, because unsent events stay in the outbox."""

        def try_publish_updates() -> None:
            try:
                publish_registry_updates(self.store, self.name)
            except httpx.HTTPStatusError as error:
                status = error.response.status_code
                get_run_logger().warning("The server rejected an event (HTTP %d). The next run resends it.", status)

        self.submit_report(try_publish_updates)

    def report_progress(self, percent: float, message: str) -> None:
        if percent < 100:
            progress_logger.info(message)
        self.submit_report(self._update_progress_artifact, percent, message)

    def _update_progress_artifact(self, percent: float, message: str) -> None:
        self._progress_artifact_id = artifacts.show_progress(self.name, self._progress_artifact_id, percent, message)


class _ServerlessRun(Run):
    """A run with no server. It sends no reports."""

    def map_calls[Returned](self, calls: Mapping[str, Call[Returned]]) -> list[Returned]:
        with ThreadPoolExecutor(_get_worker_count(self.options)) as pool:
            return list(pool.map(lambda call: call.step.fn(**call.arguments), calls.values()))

    def submit_report(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        pass


@contextmanager
def open_run(name: str, store: str, options: RunOptions, output_directory: str | None = None) -> Iterator[Run]:
    """Hold a lease for the run. `output_directory` is outside the store, and may hold the run's scratch files."""
    writable_store = WritableStore(store)
    name = check_plan_name(name)
    try:
        with ExitStack() as exit_stack:
            lease = exit_stack.enter_context(acquire_lease(writable_store.root, flow_run.id, output_directory))
            scratch_path = (
                writable_store.get_staging_directory(lease)
                if output_directory is None
                else get_scratch_path(output_directory, lease)
            )
            exit_stack.callback(paths.remove_path, scratch_path)
            run_type = Run if is_in_flow_run() else _ServerlessRun
            run = run_type(name, writable_store, options, lease, exit_stack)
            exit_stack.callback(run.cache.clear_memory)
            run.submit_registry_updates()
            yield run
            run.wait_for_background()
        writable_store.remove_orphans()
        run.cache.trim(options.cache_gb)
    except ValidationFailed as error:
        artifacts.show_table(name, "validation-failures", "What the data failed on.", error.failures)
        raise
    except LeakError as error:
        rows = [{"column": column, "leaks": True} for column in error.columns]
        artifacts.show_table(name, "audit", "Leak audit: these columns leak, so nothing was published.", rows)
        raise
    except DatabaseUnavailableError:
        raise
    except OSError as error:
        raise CrossframeError(
            f"Could not read or write a file: {error}. Published versions are unharmed. "
            "Free some space or fix the permissions, and run again."
        ) from error
    finally:
        wait_for_task_run_history()


def publish_registry_updates(store: WritableStore, name: str) -> None:
    """Send pending events and update the status artifact. The embedded server has no automations, so gets no events."""
    if get_configured_url():
        events.publish_events(store, name)
    show_status(store, name)


def _get_worker_count(options: RunOptions) -> int:
    return options.workers or max(os.process_cpu_count() or 1, 2)


def _create_task_runner(options: RunOptions) -> TaskRunner[Any]:
    workers = _get_worker_count(options)
    if options.runner == "threads":
        return ThreadPoolTaskRunner(max_workers=workers)
    if options.runner == "processes":
        return ConnectedProcessPoolTaskRunner(max_workers=workers)
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise CrossframeError("Dask is not installed. Install crossframe with its dask extra.") from None
    if options.runner != "dask":
        return DaskTaskRunner(address=options.runner)
    cluster_options = {
        "n_workers": workers,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    return DaskTaskRunner(cluster_kwargs=cluster_options)


def build_partition_calls[Returned](
    run_name_prefix: str, partitions: list[Partition], build_call: Callable[[Partition, int], Call[Returned]]
) -> dict[str, Call[Returned]]:
    """Return `build_call(partition, index)` for each partition, keyed by task run name."""
    return {
        f"{run_name_prefix}-part-{index + 1}": build_call(partition, index)
        for index, partition in enumerate(partitions)
    }
