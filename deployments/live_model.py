"""Follow a plan's current version in a store, so that a server always has one complete model."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from crossframe.io.credentials import redact_secrets
from crossframe.prediction.model import Model
from crossframe.registry.store import Store
from crossframe.registry.version import Version

log = logging.getLogger("crossframe")

_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class LoadedVersion:
    """A version's `name`, such as orders@3, its `directory`, and its `model`, which holds its plan."""

    name: str
    directory: str
    model: Model


class LiveModel:
    """`current` is replaced in one assignment, once its successor is loaded. `error` says why it is out of date."""

    def __init__(self, store: Store, reference: str) -> None:
        self._store, self._reference = store, reference
        self.current = _load_version(store.get(reference))
        self.error: str | None = None

    def refresh(self) -> None:
        try:
            if (version := self._store.get(self._reference)).folder != self.current.directory:
                self.current = _load_version(version)
                log.info("Serving %s.", version)
            self.error = None
        except Exception as error:  # No fault of the store or of a new version may stop the polling.
            if (message := redact_secrets(str(error))) != self.error:
                log.warning("Still serving %s. %s", self.current.name, message)
            self.error = message

    @contextmanager
    def follow_store(self) -> Iterator[None]:
        stopped = threading.Event()

        def poll_store() -> None:
            while not stopped.wait(_POLL_INTERVAL_SECONDS):
                self.refresh()

        threading.Thread(target=poll_store, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()


def _load_version(version: Version) -> LoadedVersion:
    model = version.get_model()
    model.predict_record(dict.fromkeys(model.plan.required))  # Compiles the plan, and parses the trees.
    return LoadedVersion(str(version), version.folder, model)
