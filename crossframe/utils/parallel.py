"""Thread-based parallelism. NumPy and Arrow release the GIL on large arrays, so processes are not needed."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from operator import call
from queue import SimpleQueue
from threading import Event, Lock
from typing import Any

import pyarrow as pa
from threadpoolctl import ThreadpoolController

_MIN_PARALLEL_ROWS = 20_000

_current_work_queue: "ContextVar[SimpleQueue[_WorkItem[Any]] | None]" = ContextVar("work_queue", default=None)
_blas_limits: list[Any] = []
_blas_lock = Lock()


def map_parallel[Item, Value](
    function: Callable[[Item], Value],
    items: Iterable[Item],
    n_rows: float = math.inf,
    cost: Callable[[Item], Any] = lambda item: 0,
) -> list[Value]:
    """Map `function` over `items` on `pa.cpu_count()` threads, starting the items of highest `cost` first.

    Runs serially if `n_rows` is small. On failure, cancels unstarted items and raises the first error in item order.
    """
    items = list(items)
    if n_rows < _MIN_PARALLEL_ROWS or len(items) < 2 or pa.cpu_count() < 2:
        return [function(item) for item in items]
    outer_queue = _current_work_queue.get()
    work_queue, pool = outer_queue or SimpleQueue(), _get_thread_pool(os.getpid(), pa.cpu_count() - 1)
    work_items = [_WorkItem(partial(function, item), work_queue) for item in items]
    by_cost = [
        work_items[index] for index in sorted(range(len(items)), key=lambda index: cost(items[index]), reverse=True)
    ]
    try:
        for work_item in by_cost[1:]:
            pool.submit(work_item.run)
            work_queue.put(work_item)
        # The caller runs every unclaimed item, so nested calls cannot deadlock and need no extra threads.
        for work_item in by_cost:
            work_item.run()
            if work_item.error:
                break
    finally:
        for work_item in work_items:
            work_item.cancel()
        for work_item in work_items:
            # The outermost caller runs nested items while it waits. Blocking on a future would leave its core idle.
            while not outer_queue and not work_item.done.is_set():
                work_queue.get().run()
            work_item.done.wait()
    if first_error := next((work_item.error for work_item in work_items if work_item.error), None):
        raise first_error
    return [work_item.results.pop() for work_item in work_items]


class _WorkItem[Value]:
    """A call that is run by the first thread to claim it. Nested calls enqueue their items in the same `work_queue`."""

    def __init__(self, call: Callable[[], Value], work_queue: "SimpleQueue[_WorkItem[Any]]") -> None:
        # `list.pop` is atomic, and releases the reference to the call's arrays.
        self._pending_calls, self._work_queue = [call], work_queue
        self.results: list[Value] = []
        self.error: BaseException | None = None
        self.done = Event()

    def run(self) -> None:
        if call := self._claim():
            try:
                with _current_work_queue.set(self._work_queue):
                    self.results.append(call())
            except BaseException as error:
                self.error = error
            self.done.set()
            self._work_queue.put(self)  # This wakes the outermost caller.

    def cancel(self) -> None:
        if self._claim():
            self.done.set()

    def _claim(self) -> Callable[[], Value] | None:
        try:
            return self._pending_calls.pop()
        except IndexError:
            return None


@cache
def _get_thread_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return a persistent pool, whose threads reuse their allocator arenas. `process_id` gives a fork a new one."""
    return ThreadPoolExecutor(thread_count, "crossframe")


def run_parallel_pair[Item, Value](
    first: Callable[[], Item], second: Callable[[], Value], n_rows: float = math.inf
) -> tuple[Item, Value]:
    """Call `first` and `second` concurrently, and return both results."""
    values: list[Any] = map_parallel(call, [first, second], n_rows)
    return values[0], values[1]


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, producing the next one on a background thread.

    The thread is dedicated: a read that blocks on I/O would otherwise occupy a worker of the compute pool.
    """
    with ThreadPoolExecutor(1) as pool:
        next_item = pool.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = pool.submit(next, items, None)
            yield item


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since its workers busy-wait for 0.1 s after each product and starve the thread pool.

    The limit is process-wide, so the last thread to exit restores the original value.
    """
    with _blas_lock:
        _blas_limits.append(_get_blas_controller().limit(limits=1))
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limits.pop().restore_original_limits()


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


class MemoCache[Item, Value]:
    """A thread-safe cache that computes each key's value once.

    cachetools' `cachedmethod` would create a reference cycle, which retains the owner's arrays until garbage
    collection.
    """

    def __init__(self) -> None:
        self.values: dict[Item, Value] = {}
        self._locks: dict[Item, Lock] = {}

    def get_or_compute(self, key: Item, compute: Callable[[Item], Value]) -> Value:
        if key not in self.values:
            with self._locks.setdefault(key, Lock()):
                if key not in self.values:
                    self.values[key] = compute(key)
        return self.values[key]
