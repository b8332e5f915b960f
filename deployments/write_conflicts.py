"""ASGI middleware that repeats a request which Prefect's server refused because of a SQLite write conflict.

Most of its transactions read before they write. SQLite refuses such a write at once, ignoring its busy timeout, if
another has committed since the read. Prefect rolls back and answers HTTP 503. Its client retries, but its UI does not.
"""

import asyncio
from contextlib import suppress
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_RETRY_DELAYS_SECONDS = [min(0.02 * 2**index, 1) for index in range(20)]


class RetryWriteConflicts:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received: list[Message] = []
        for delay in _RETRY_DELAYS_SECONDS:
            with suppress(_Unavailable):
                return await self._app(dict(scope), _replay(received, receive), _raise_if_unavailable(send))
            await asyncio.sleep(delay)
        return await self._app(scope, _replay(received, receive), send)


class _Unavailable(BaseException):
    """Aborts an attempt before any of its response is sent. The application's handlers catch only `Exception`."""


def _replay(received: list[Message], receive: Receive) -> Receive:
    """Return the messages in `received` again, and then new ones, which are appended to it."""
    pending = list(received)

    async def receive_next() -> Message:
        if pending:
            return pending.pop(0)
        received.append(message := await receive())
        return message

    return receive_next


def _raise_if_unavailable(send: Send) -> Send:
    async def send_message(message: Message) -> None:
        if message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE:
            raise _Unavailable
        await send(message)

    return send_message
