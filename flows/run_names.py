"""The names of flow runs, which are the only free text in a row of the UI's list."""

import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import httpx
from prefect.context import FlowRunContext

from crossframe.errors import escape_control_characters
from crossframe.io.credentials import redact_secrets
from crossframe.tasks.client import open_api_client

_MAX_SUMMARY_LENGTH = 70

RunNameFormatter = Callable[[Mapping[str, Any]], str]


def choose_run_name(format_run_name: RunNameFormatter, parameters: Mapping[str, Any]) -> str:
    """Keep the name of a run that was requested from a deployment, since a typed name and a random one look alike."""
    context = FlowRunContext.get()
    run = context and context.flow_run
    if run and run.deployment_id and not run.auto_scheduled and "cause" not in parameters:
        return run.name
    return format_run_name(parameters)


def append_run_summary(summary: str) -> None:
    """Append `summary` to the name of the current flow run, if there is one."""
    context = FlowRunContext.get()
    if context and context.flow_run:
        text = textwrap.shorten(redact_secrets(summary), _MAX_SUMMARY_LENGTH, placeholder="…")
        with suppress(httpx.HTTPStatusError), open_api_client() as client:  # A name is not worth failing the run.
            client.set_flow_run_name(context.flow_run.id, f"{context.flow_run.name}: {escape_control_characters(text)}")
