"""Every use of Prefect that is outside its public API. Check this module before raising the bound on its version.

- `SyncPrefectClient._client`: the only public way to add httpx hooks is `httpx_settings`, with which Prefect opens a
  new client for each of its own requests.
- A `Retry-After` header added on the client side: no setting controls the initial retry delay.
- `prefect.server.api.server.create_app`: the public `prefect server start` cannot import before it has a port,
  and takes no middleware.
- `ProcessPoolTaskRunner._forward_subprocess_messages`: its thread has no settings context, and no hook sets one.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import httpx
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.task_runners import ProcessPoolTaskRunner

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

_INITIAL_RETRY_DELAYS_SECONDS = 0.1, 0.5


def set_request_hook(client: SyncPrefectClient, hook: Callable[[httpx.Request], None]) -> None:
    """Call `hook` before each attempt of each request, instead of any earlier request hook."""
    client._client.event_hooks["request"] = [hook]


def add_response_hook(client: SyncPrefectClient, hook: Callable[[httpx.Response], None]) -> None:
    """Call `hook` on each response. Adding the same hook again has no effect."""
    hooks = client._client.event_hooks["response"]
    if hook not in hooks:
        hooks.append(hook)


def shorten_retry_delay(response: httpx.Response) -> None:
    """Shorten the first retry delays after HTTP 503. A SQLite write conflict is brief, but Prefect would wait 2 s."""
    if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
        retry_index = response.request.extensions.get("unavailable_count", 0)
        response.request.extensions["unavailable_count"] = retry_index + 1
        if retry_index < len(_INITIAL_RETRY_DELAYS_SECONDS):
            response.headers.setdefault("Retry-After", str(_INITIAL_RETRY_DELAYS_SECONDS[retry_index]))


class ConnectedProcessPoolTaskRunner(ProcessPoolTaskRunner):
    """Forwards the workers' logs and events to the flow's server.

    Otherwise Prefect starts an ephemeral server for them, which can outlive this process and keep its pipes open.
    """

    def __enter__(self) -> Self:
        self._api_url = get_current_settings().api.url
        return super().__enter__()

    def _forward_subprocess_messages(self) -> None:
        with temporary_settings({PREFECT_API_URL: self._api_url}):
            super()._forward_subprocess_messages()


def create_server_app(is_embedded: bool) -> Any:
    """Return the ASGI application of a Prefect server. An embedded one has no UI, scheduler or automations."""
    from prefect.server.api.server import create_app

    return create_app(ephemeral=is_embedded, final=True)
