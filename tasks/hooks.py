"""Setup for every process that runs a task: log redaction, and the reader of Secret blocks."""

import logging

from prefect.exceptions import ObjectNotFound

from crossframe.errors import CrossframeError
from crossframe.io import credentials
from crossframe.tasks.client import open_api_client


class _RedactingLogFilter(logging.Filter):
    """Redact credentials from log records, and drop the traceback of a `CrossframeError`, whose message suffices."""

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, CrossframeError):
            record.exc_info = record.exc_text = None
            return record.name == "prefect.flow_runs" and "unexpected" not in record.getMessage()
        if record.exc_info and error:
            record.exc_text = credentials.redact_secrets(logging.Formatter().formatException(record.exc_info))
        if (message := credentials.redact_secrets(record.getMessage())) != record.getMessage():
            record.msg, record.args = message, None
        return True


def _read_secret_block(name: str) -> str:
    try:
        with open_api_client() as client:
            return str(client.read_block_document_by_name(name, "secret", include_secrets=True).data["value"])
    except ObjectNotFound:
        raise CrossframeError(
            f"There is no Secret block {name!r} on the Prefect server. Create it in Blocks."
        ) from None


def install_hooks() -> None:
    for name in ("flow_runs", "task_runs", "engine"):
        logging.getLogger(f"prefect.{name}").addFilter(_RedactingLogFilter())
    credentials.block_readers.append(_read_secret_block)
