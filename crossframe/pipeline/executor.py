"""How steps are run: the protocol, and the executor of `design`. The flows' executor is in `flows/executor.py`."""

from collections.abc import Callable, Sequence
from typing import Concatenate, Protocol

from crossframe.pipeline.workspace import MemoryWorkspace, Workspace
from crossframe.utils.parallel import map_parallel


class Executor(Protocol):
    """Runs the functions in `steps.py`, and supplies their first argument, `workspace`."""

    @property
    def workspace(self) -> Workspace: ...

    @property
    def is_in_memory(self) -> bool:
        """Whether no step is cached or distributed, and the whole cross-frame will be held in memory."""

    def run_step[**Arguments, Returned](
        self,
        step: Callable[Concatenate[Workspace, Arguments], Returned],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Returned: ...

    def run_batches[**Arguments, Returned](
        self,
        step: Callable[Concatenate[Workspace, str, Arguments], Returned],
        batch_names: Sequence[str],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Returned]:
        """Run `step` once for each of `batch_names`, possibly in parallel. Return the results in that order."""

    def report_progress(self, percent: float, message: str) -> None: ...


class MemoryExecutor:
    """An `Executor` that calls each step directly."""

    is_in_memory = True

    def __init__(self) -> None:
        self.workspace = MemoryWorkspace()

    def run_step[**Arguments, Returned](
        self,
        step: Callable[Concatenate[Workspace, Arguments], Returned],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Returned:
        return step(self.workspace, *args, **kwargs)

    def run_batches[**Arguments, Returned](
        self,
        step: Callable[Concatenate[Workspace, str, Arguments], Returned],
        batch_names: Sequence[str],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Returned]:
        return map_parallel(lambda batch_name: step(self.workspace, batch_name, *args, **kwargs), batch_names)

    def report_progress(self, percent: float, message: str) -> None:
        pass
