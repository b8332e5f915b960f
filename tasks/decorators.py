"""Task decorators: `io_task` retries transient I/O errors only, and `cached_task` also reuses cached results."""

import errno
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Protocol, cast, get_type_hints
from uuid import UUID

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.runtime import flow_run
from prefect.states import Completed

from crossframe.tasks import hooks
from crossframe.tasks.cache import Cache, compute_cache_key
from crossframe.tasks.client import get_configured_url, is_in_flow_run
from crossframe.utils.models import Model, extract_settings_group

_PERMANENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.EFBIG, errno.ENOTDIR, errno.EISDIR)


hooks.install_hooks()

# Task runs that the embedded server must record before this process exits, by flow run ID.
pending_task_run_ids: dict[str | None, set[UUID]] = {}


def register_task_run(task_run_id: UUID | None) -> None:
    if task_run_id and not get_configured_url():
        pending_task_run_ids.setdefault(flow_run.id, set()).add(task_run_id)


def _is_retryable(task: Any, run: Any, state: Any) -> bool:
    error = state.data
    return isinstance(error, OSError) and error.errno not in _PERMANENT_ERRNOS


class Step[**Arguments, Returned](Task[Arguments, Returned]):
    """A task with typed calls. `find_cached` looks up the result for given arguments without creating a task run."""

    find_cached: Callable[[dict[str, Any]], Returned | None] | None = None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:  # type: ignore[override]
        if not is_in_flow_run():
            return self.fn(*args, **kwargs)
        # Called directly, a task that returns its own state would yield that state, not its data.
        call: Any = super().__call__
        state = call(*args, return_state=True, **kwargs)
        register_task_run(state.state_details.task_run_id)
        return cast(Returned, state.result())

    def build_call(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Call[Returned]:
        """Bind the arguments, for `Run.map_calls` to submit."""
        return Call(self, inspect.signature(self.fn).bind(*args, **kwargs).arguments)


@dataclass(frozen=True)
class Call[Returned]:
    step: Step[..., Returned]
    arguments: dict[str, Any]

    def find_cached(self) -> Returned | None:
        return self.step.find_cached(self.arguments) if self.step.find_cached else None


type ResultHook = Callable[[Cache, Any], None]


class TaskDecorator(Protocol):
    def __call__[**Arguments, Returned](self, function: Callable[Arguments, Returned]) -> Step[Arguments, Returned]: ...


def io_task(name: str) -> TaskDecorator:
    """Make a task that retries I/O failures. `name` is shown in the Prefect UI."""
    return partial(_build_io_task, name)


def cached_task(name: str, on_computed: ResultHook | None = None) -> TaskDecorator:
    """Make an `io_task` that skips the call if its result is in the cache.

    `on_computed` is called with the cache and each new result. If it raises, the result is not recorded.
    """
    return partial(_build_cached_task, name, on_computed)


def _build_io_task[**Arguments, Returned](
    name: str, function: Callable[Arguments, Returned]
) -> Step[Arguments, Returned]:
    return Step(
        function,
        name=name,
        task_run_name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=2,
        retry_delay_seconds=[1, 5],
        retry_condition_fn=_is_retryable,
    )


def _build_cached_task[**Arguments, Returned](
    name: str, on_computed: ResultHook | None, function: Callable[Arguments, Returned]
) -> Step[Arguments, Returned]:
    """`function` takes the cache as its first argument, and returns a `Ref` or a dataclass of them.

    Settings are narrowed to the annotated group, so `function` cannot read a setting that is not in its cache key.
    """
    hints, signature = get_type_hints(function), inspect.signature(function)
    cache_parameter = next(iter(signature.parameters))

    def narrow_settings(arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: extract_settings_group(value, hints[name]) if isinstance(value, Model) else value
            for name, value in arguments.items()
        }

    def compute_key(arguments: dict[str, Any]) -> str | None:
        key_items = [(name, value) for name, value in narrow_settings(arguments).items() if name != cache_parameter]
        return compute_cache_key(function.__name__, sorted(key_items))

    def find_cached(arguments: dict[str, Any]) -> Returned | None:
        return cast(Returned | None, arguments[cache_parameter].find_result(compute_key(arguments), hints["return"]))

    @wraps(function)
    def run_cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if (cached_result := find_cached(arguments)) is not None:
            if not TaskRunContext.get():  # Only a task run unwraps a state.
                return cached_result
            return Completed(name="Cached", message="Nothing that this step reads has changed.", data=cached_result)
        cache = arguments[cache_parameter]
        result = cast(Callable[..., Returned], function)(**narrow_settings(arguments))
        if on_computed:
            on_computed(cache, result)
        return cache.record_result(compute_key(arguments), result)

    step = _build_io_task(name, run_cached)
    step.find_cached = find_cached
    return step
