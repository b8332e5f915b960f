"""Import large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """Disable garbage collection during imports, then freeze the heap. Scanning modules costs seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
