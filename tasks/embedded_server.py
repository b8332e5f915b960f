"""Prefect servers on loopback that exit when their parent process does, even if it is killed.

Run as a program, this module is the embedded server. Prefect's ephemeral server starts after the parent's imports and
repeats them. This one imports concurrently with its parent, and opens no database until it reads a port from stdin.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

from crossframe.errors import ServerError
from crossframe.utils.imports import suspend_gc_for_imports

SHUTDOWN_TIMEOUT_SECONDS = 3
_STARTUP_TIMEOUT_SECONDS = 180  # A first start migrates the database.
# Only the UI lists block types, and finding them imports every Prefect integration that is installed.
_NO_BLOCK_REGISTRATION_ENV = {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
}


def spawn_module(module: str, *arguments: str, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Run `module` in a new session, so that Ctrl-C does not stop it before the runs that report to it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def wait_until_healthy(url: str, server: subprocess.Popen[bytes]) -> None:
    import httpx  # The command line starts a server before it imports anything slow.

    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    with httpx.Client(trust_env=False) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return
            time.sleep(0.05)
    raise ServerError("The Prefect server did not start. Run 'prefect server start' to see why.")


def exit_with_parent() -> None:
    """Block until stdin closes, which happens when the parent exits, and then terminate this process."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(0)


class _EmbeddedServer:
    """A private server with no UI, schedules or automations. `url` is None until `start` is called."""

    def __init__(self) -> None:
        self.url: str | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._healthy_process: subprocess.Popen[bytes] | None = None
        self._start_lock = threading.Lock()

    def warm_up(self, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.url, self._process = None, spawn_module(__name__, environment=environment)
            atexit.register(_stop_server, self._process)
        return self._process

    def start(self, environment: Mapping[str, str]) -> str:
        with self._start_lock:
            process = self.warm_up(environment)
            if self.url is None:
                assert process.stdin is not None
                with socket.create_server(("127.0.0.1", 0)) as probe_socket:
                    port = probe_socket.getsockname()[1]
                os.write(process.stdin.fileno(), str(port).encode())
                self.url = f"http://127.0.0.1:{port}/api"
            if self._healthy_process is not process:
                wait_until_healthy(self.url, process)
                self._healthy_process = process
            return self.url


embedded_server = _EmbeddedServer()


def _stop_server(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    with suppress(subprocess.TimeoutExpired):  # It exits with this process anyway.
        server.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)


def _run_embedded_server() -> None:
    port: Future[int] = Future()

    def watch_parent() -> None:
        if not (port_bytes := os.read(sys.stdin.fileno(), 5)):
            os._exit(0)
        port.set_result(int(port_bytes))
        exit_with_parent()

    threading.Thread(target=watch_parent, daemon=True).start()
    os.environ.update(_NO_BLOCK_REGISTRATION_ENV)
    with suspend_gc_for_imports():
        from prefect.settings import get_current_settings

        if get_current_settings().api.url:  # A profile sets a server: defer the imports until this one is needed.
            port.result()
        import uvicorn

        from crossframe.tasks.prefect_internals import create_server_app

        app = create_server_app(is_embedded=True)
    uvicorn.run(app, host="127.0.0.1", port=port.result(), log_level="error", lifespan="on")


if __name__ == "__main__":
    _run_embedded_server()
