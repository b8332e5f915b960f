"""The Prefect server, with its UI and services, that `crossframe serve` starts if none is configured."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from crossframe.errors import CrossframeError
from crossframe.tasks.embedded_server import (
    SHUTDOWN_TIMEOUT_SECONDS,
    exit_with_parent,
    spawn_module,
    wait_until_healthy,
)

# Leases persist across restarts, so the server can release the concurrency slot of a run that crashed with it.
_PERSISTENT_LEASES_ENV = {
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem"
}


@contextmanager
def run_local_server(port: int) -> Iterator["subprocess.Popen[bytes]"]:
    _wait_for_free_port(port)
    url = f"http://127.0.0.1:{port}/api"
    variables = _PERSISTENT_LEASES_ENV | os.environ | {"PREFECT_API_URL": url}
    with spawn_module(__name__, str(port), environment=variables) as server:
        wait_until_healthy(url, server)
        yield server


def _wait_for_free_port(port: int) -> None:
    """Wait until `port` can be bound, because the server of a killed `serve` may still be shutting down."""
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS + 2
    while time.monotonic() < deadline and 0 <= port < 2**16:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    raise CrossframeError(f"Port {port} is not free. Choose another with --port, or set PREFECT_API_URL.")


def _run_server(port: int) -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()
    import uvicorn

    from crossframe.deployments.write_conflicts import RetryWriteConflicts
    from crossframe.tasks.prefect_internals import create_server_app

    app = RetryWriteConflicts(create_server_app(is_embedded=False))
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error", lifespan="on")


if __name__ == "__main__":
    _run_server(int(sys.argv[1]))
