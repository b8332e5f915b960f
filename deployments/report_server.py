"""The HTTP server for the versions' reports. It takes a plan name and a number, and never a path."""

import socket
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, PlainTextResponse

from crossframe.errors import CrossframeError
from crossframe.io import paths
from crossframe.registry.store import Store

# A report's header changes with the version's status.
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


@dataclass(frozen=True)
class ReportAddress:
    """Where to listen, and the `url` that browsers use if it differs. With no `port`, prefer `default_port`."""

    host: str
    port: int | None
    default_port: int
    url: str | None


def create_report_app(store: Store, names: Collection[str], allowed_hosts: list[str]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts)

    @app.get("/reports/{reference}")
    def get_report(reference: str) -> Response:
        """Return the report of NAME@VERSION, or of the current version of NAME."""
        with suppress(CrossframeError, FileNotFoundError):
            if reference.partition("@")[0] in names:
                return HTMLResponse(paths.read_bytes(store.get(reference).report_path), headers=_HEADERS)
        return PlainTextResponse("There is no such report. Its version may have been deleted.", 404, _HEADERS)

    return app


@contextmanager
def run_report_server(store: Store, names: Collection[str], address: ReportAddress) -> Iterator[str]:
    """Serve the reports of the plans `names` on a thread, and yield the server's base URL."""
    with _open_listener(address) as listener:
        bound_ip, port = ip_address(listener.getsockname()[0]), listener.getsockname()[1]
        host = socket.getfqdn() if bound_ip.is_unspecified else address.host
        url = address.url or f"http://{host}:{port}"
        # On loopback, refuse other host names: a web page could point its own name at this address.
        allowed_hosts = [host, "localhost", str(urlsplit(url).hostname)] if bound_ip.is_loopback else ["*"]
        app = create_report_app(store, names, allowed_hosts)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="error", lifespan="off"))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def _open_listener(address: ReportAddress) -> socket.socket:
    if address.port is None:
        with suppress(OSError, OverflowError):  # Another `serve` may have it.
            return socket.create_server((address.host, address.default_port))
    try:
        return socket.create_server((address.host, address.port or 0))
    except (OSError, OverflowError) as error:
        raise CrossframeError(
            f"Cannot serve the reports on {address.host!r}: {error}. Check --report-host and --report-port."
        ) from None
