"""Where steps keep their results. Steps exchange references, so the same step runs in memory or on a remote worker."""

from dataclasses import dataclass
from itertools import count
from threading import Lock
from typing import Any, Protocol, cast

from crossframe.settings import FitSettings
from crossframe.splits.folds import Folds, SplitChoice, SplitResult
from crossframe.table.encoded import EncodedTable
from crossframe.table.schema_inference import TableSpec
from crossframe.training.context import FitContext
from crossframe.training.summary import Summary


@dataclass(frozen=True)
class Ref[Value]:
    """A reference to a value in a `Workspace`. In the flows' cache, `key` is the digest of the value's file."""

    key: str


@dataclass(frozen=True)
class ContextRefs:
    """The values from which a `FitContext` is built."""

    spec: Ref[TableSpec]
    summary: Ref[Summary]
    table: Ref[EncodedTable]
    folds: Ref[Folds]
    split_choice: Ref[SplitChoice]


class Workspace(Protocol):
    """Storage for the inputs and results of steps."""

    def save[Value](self, value: Value) -> Ref[Value]: ...

    def load[Value](self, ref: Ref[Value]) -> Value: ...

    def load_context(self, refs: ContextRefs, settings: FitSettings) -> FitContext: ...


class SharedContext:
    """Holds a workspace's latest `FitContext`, so that steps in one process reuse the bases and sums cached in it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._refs: ContextRefs | None = None
        self._context: FitContext | None = None

    def load(self, workspace: Workspace, refs: ContextRefs, settings: FitSettings) -> FitContext:
        with self._lock:
            if self._context is None or self._refs != refs or self._context.settings != settings:
                self._context = None  # Free the previous table before loading the next.
                spec, summary = workspace.load(refs.spec), workspace.load(refs.summary)
                split_result = SplitResult(workspace.load(refs.folds), workspace.load(refs.split_choice))
                self._context = FitContext(spec, summary, workspace.load(refs.table), split_result, settings)
                self._refs = refs
            return self._context

    def clear(self) -> None:
        with self._lock:
            self._context = None

    def __reduce__(self) -> tuple[type[SharedContext], tuple[()]]:
        """Pickle as an empty instance: a worker process builds its own context."""
        return SharedContext, ()


class MemoryWorkspace:
    """A `Workspace` that holds the values themselves, with no copying or hashing."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._keys = count()  # Batches save concurrently.
        self._shared_context = SharedContext()

    def save[Value](self, value: Value) -> Ref[Value]:
        key = str(next(self._keys))
        self._values[key] = value
        return Ref(key)

    def load[Value](self, ref: Ref[Value]) -> Value:
        return cast(Value, self._values[ref.key])

    def load_context(self, refs: ContextRefs, settings: FitSettings) -> FitContext:
        return self._shared_context.load(self, refs, settings)
