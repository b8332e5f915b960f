"""The Prefect server's URL and API client."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefect.client.orchestration import SyncPrefectClient
from prefect.context import FlowRunContext, SyncClientContext
from prefect.settings import get_current_settings

from crossframe.tasks.prefect_internals import add_response_hook, shorten_retry_delay

# URLs of servers that are private to this process, and exit with it.
embedded_urls: set[str] = set()


def get_configured_url() -> str | None:
    url = get_current_settings().api.url
    return None if url in embedded_urls else url


def is_in_flow_run() -> bool:
    """Outside a flow run, tasks run as plain functions and nothing is sent to a server."""
    return FlowRunContext.get() is not None


@contextmanager
def open_api_client() -> Iterator[SyncPrefectClient]:
    """Reuse the run's client if there is one, because creating a client takes tens of milliseconds."""
    with SyncClientContext.get_or_create() as context:
        add_response_hook(context.client, shorten_retry_delay)
        yield context.client
