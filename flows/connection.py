"""Connect to the configured Prefect server, or start the embedded one."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.request import getproxies, proxy_bypass

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext, SyncClientContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED,
    get_current_settings,
    temporary_settings,
)

from crossframe.errors import CrossframeError, ServerError
from crossframe.io import credentials
from crossframe.tasks.client import embedded_urls, get_configured_url, is_in_flow_run, open_api_client
from crossframe.tasks.decorators import pending_task_run_ids
from crossframe.tasks.embedded_server import embedded_server
from crossframe.tasks.prefect_internals import add_response_hook, set_request_hook

progress_logger = logging.getLogger("crossframe.progress")
_HISTORY_TIMEOUT_SECONDS = 30
_HEALTH_CHECK_TIMEOUT_SECONDS = 10
_RETRY_TIMEOUT_SECONDS = 8
_BUSY_STATUSES = httpx.codes.SERVICE_UNAVAILABLE, httpx.codes.TOO_MANY_REQUESTS
_INVALID_REQUEST_STATUSES = httpx.codes.REQUEST_ENTITY_TOO_LARGE, httpx.codes.UNPROCESSABLE_ENTITY


def _resolve_server_url() -> str:
    """Return the URL of the configured server, or else of the enclosing flow's, or else of the embedded server."""
    if url := get_current_settings().api.url:
        return url
    if outer_flow := FlowRunContext.get():
        url = str(outer_flow.client.api_url).rstrip("/")
    else:
        if not embedded_server.url:
            progress_logger.info("Starting an embedded Prefect server")
        url = embedded_server.start(get_current_settings().to_environment_variables(exclude_unset=True))
    embedded_urls.add(url)
    return url


def flush_to_server() -> None:
    """Send the logs and events that Prefect still holds in its queues."""
    APILogHandler().flush()
    EventsWorker.instance().wait_until_empty()  # Draining a queue that is not empty logs a warning.
    EventsWorker.drain_all()


def require_server() -> None:
    with connect_to_server():
        pass


@contextmanager
def connect_to_server() -> Iterator[None]:
    """Connect to the server, check its health, and apply a short retry timeout to the client's requests."""
    bypass_proxies_on_loopback()
    owns_client = SyncClientContext.get() is None  # Inside a user's flow, that flow's client sets the timeouts.
    with (
        _translate_http_errors(),
        temporary_settings({PREFECT_API_URL: _resolve_server_url()}),
        ExitStack() as exit_stack,
    ):
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0, PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED: False}):
            client = exit_stack.enter_context(open_api_client())
            _check_server_health(client)
        if get_current_settings().client.server_version_check_enabled:
            client.raise_for_api_version_mismatch_once()
        if owns_client:
            deadline = _RetryDeadline()
            set_request_hook(client, deadline.check)
            add_response_hook(client, deadline.reset)
        yield


def _check_server_health(client: SyncPrefectClient) -> None:
    """`/health` needs no credentials, so also call an endpoint that does. HTTP 503 and 429 count as healthy."""
    client.request("GET", "/health", timeout=_HEALTH_CHECK_TIMEOUT_SECONDS)
    try:
        client.request("POST", "/flows/count", json={}, timeout=_HEALTH_CHECK_TIMEOUT_SECONDS)
    except httpx.HTTPStatusError as error:
        if error.response.status_code not in _BUSY_STATUSES:
            raise


class _RetryDeadline:
    """Limits retries to `_RETRY_TIMEOUT_SECONDS`. Prefect retries each request for a minute, failure reports too."""

    def __init__(self) -> None:
        self._has_expired = False

    def check(self, request: httpx.Request) -> None:
        now = time.monotonic()
        self._has_expired |= now - request.extensions.setdefault("unanswered_since", now) > _RETRY_TIMEOUT_SECONDS
        if self._has_expired:
            raise _build_server_error(httpx.ConnectError("it went away during the run"))

    def reset(self, response: httpx.Response) -> None:
        if response.status_code != httpx.codes.BAD_GATEWAY:
            response.request.extensions.pop("unanswered_since", None)


@contextmanager
def _translate_http_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise _build_server_error(error) from None


def _build_server_error(error: httpx.HTTPError) -> CrossframeError:
    url = get_configured_url() or "the embedded address"
    status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
    if status in _BUSY_STATUSES:
        problem = f"is busy (HTTP {status}). Run again: finished steps are cached. If it recurs, move it to PostgreSQL."
    elif isinstance(error, httpx.HTTPStatusError) and status in _INVALID_REQUEST_STATUSES:
        problem = (
            f"refused the request (HTTP {status}: {_extract_refusal_reason(error.response)}). If the run's parameters "
            "are too large, shorten their lists, or raise PREFECT_SERVER_API_MAX_PARAMETER_SIZE on the server."
        )
    elif status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        problem = f"refuses the credentials (HTTP {status}). Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Cloud."
    else:
        address = httpx.URL(get_configured_url() or "http://127.0.0.1")
        proxy = None if proxy_bypass(address.host) else getproxies().get(address.scheme) or getproxies().get("all")
        if proxy:
            remedy = f"Check the proxy {proxy}, or add {address.host} to NO_PROXY."
        else:
            remedy = (
                "Start it, or check PREFECT_API_URL, which ends in /api. Without that, the embedded server is used."
            )
        cause = f"HTTP {status}" if status else str(error) or type(error).__name__
        problem = f"does not answer ({cause}). {remedy}"
    return ServerError(credentials.redact_secrets(f"The Prefect server at {url} {problem}"))


def _extract_refusal_reason(response: httpx.Response) -> str:
    """Return the first validation message. The rest of the body repeats the request."""
    with suppress(ValueError, LookupError, TypeError):
        return str(response.json()["exception_detail"][0]["msg"]).removeprefix("Value error, ").rstrip(".")
    return response.reason_phrase


def bypass_proxies_on_loopback() -> None:
    """Add 127.0.0.1 to `no_proxy`, because a proxy cannot reach a server on this machine's loopback."""
    if not get_configured_url() and getproxies() and not proxy_bypass("127.0.0.1"):
        os.environ["no_proxy"] = ",".join(filter(None, [getproxies().get("no"), "127.0.0.1"]))


def wait_for_task_run_history() -> None:
    """Wait until the embedded server has recorded every task run, because it exits with this process."""
    if get_configured_url() or not is_in_flow_run():
        return
    flush_to_server()
    pending_ids = [str(run_id) for run_id in pending_task_run_ids.pop(flow_run.id, ())]
    finished_filter = {
        "id": {"any_": pending_ids},
        "state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED", "CANCELLED"]}},
    }
    deadline = time.monotonic() + _HISTORY_TIMEOUT_SECONDS
    with open_api_client() as client:
        while pending_ids and time.monotonic() < deadline:
            if client.request("POST", "/task_runs/count", json={"task_runs": finished_filter}).json() >= len(
                pending_ids
            ):
                return
            time.sleep(0.05)
