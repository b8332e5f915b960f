"""The flows' implementation of the engine's `Executor` protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, cast

from crossframe.flows.runtime import Run
from crossframe.pipeline.workspace import Workspace
from crossframe.tasks.steps import STEP_TASKS


@dataclass(frozen=True)
class TaskExecutor:
    """Runs each step as a cached task of `run`, and batches in parallel on its workers."""

    run: Run
    is_in_memory = False

    @property
    def workspace(self) -> Workspace:
        return self.run.cache

    def run_step[**Arguments, Returned](
        self,
        step: Callable[Concatenate[Workspace, Arguments], Returned],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Returned:
        return cast(Returned, STEP_TASKS[step](self.workspace, *args, **kwargs))

    def run_batches[**Arguments, Returned](
        self,
        step: Callable[Concatenate[Workspace, str, Arguments], Returned],
        batch_names: Sequence[str],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Returned]:
        task = STEP_TASKS[step]
        return self.run.map_calls(
            {f"{task.name}-{name}": task.build_call(self.workspace, name, *args, **kwargs) for name in batch_names}
        )

    def report_progress(self, percent: float, message: str) -> None:
        self.run.report_progress(percent, message)
