"""What omnictl adds to every engine's HTTP server: refusals, headers that say what made an answer, and metrics."""

from __future__ import annotations

import contextvars
import json
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from omnictl import prometheus
from omnictl.errors import Reason
from omnictl.replica.gate import Ticket

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Any, Send], Awaitable[None]]

_STATUS = {
    Reason.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Reason.UNKNOWN_ADAPTER: HTTPStatus.NOT_FOUND,
    **dict.fromkeys((Reason.USE_REPLICA, Reason.WRONG_STATE, Reason.BUSY), HTTPStatus.CONFLICT),
    Reason.UNIMPLEMENTED: HTTPStatus.NOT_IMPLEMENTED,
}
#: Some streams send a few events before they make their request. The headers wait for at most this many events.
_MOST_HELD = 16

_tickets: contextvars.ContextVar[list[Ticket] | None] = contextvars.ContextVar("omnictl_tickets", default=None)


def http_status(reason: Reason) -> HTTPStatus:
    return _STATUS.get(reason, HTTPStatus.SERVICE_UNAVAILABLE)


def path_of(scope: Scope) -> str:
    """The path of an HTTP request. Empty for any other ASGI scope."""
    return scope["path"].removeprefix(scope.get("root_path", "")) if scope["type"] == "http" else ""


def answering_with(ticket: Ticket) -> Ticket:
    """Has the response's headers describe `ticket`. Call it in the task of the ticket's HTTP request."""
    if (tickets := _tickets.get()) is not None:
        tickets.append(ticket)
    return ticket


async def serve(app: App, scope: Scope, receive: Any, send: Send, not_ready: str = "") -> None:
    """The body of an ASGI middleware. With `not_ready` it answers 503, before a stream could send its 200."""
    if not_ready:
        error = {"message": not_ready, "type": "ServiceUnavailableError", "param": None, "code": 503}
        await _respond(send, 503, b"application/json", json.dumps({"error": error}).encode())
    elif path_of(scope) == "/metrics":
        await _with_our_metrics(app, scope, receive, send)
    elif scope.get("method") == "POST":
        await _with_headers(app, scope, receive, send)
    else:
        await app(scope, receive, send)


async def _with_headers(app: App, scope: Scope, receive: Any, send: Send) -> None:
    """Holds the start of the response back until the request has its ticket, and adds the ticket's headers."""
    tickets: list[Ticket] = []
    held: list[Message] | None = []

    async def send_once_admitted(message: Message) -> None:
        nonlocal held
        if held is None:
            return await send(message)
        held.append(message)
        if len(held) > 1 and (tickets or not message.get("more_body") or len(held) > _MOST_HELD):
            start, *bodies = held
            held = None
            await send({**start, "headers": [*start.get("headers", ()), *_headers(tickets)]})
            for body in bodies:
                await send(body)

    token = _tickets.set(tickets)
    try:
        await app(scope, receive, send_once_admitted)
    finally:
        _tickets.reset(token)


def _headers(tickets: Sequence[Ticket]) -> list[tuple[bytes, bytes]]:
    """The headers that say which weights and which adapter made an answer.

    A header lists several values if a batch had several adapters, or a request went on across an update.
    """
    weights = [used for ticket in tickets for used in ticket.weights()]
    adapted = [ticket for ticket in tickets if ticket.adapter is not None]
    adapters = dict.fromkeys((ticket.adapter, ticket.adapter_version) for ticket in adapted)
    fields: dict[str, list[object]] = {
        "version": list(dict.fromkeys(used.version for used in weights)),
        "update-id": list(dict.fromkeys(used.update_id for used in weights if used.update_id)),
        "adapter": [name for name, _ in adapters],
        "adapter-version": [version for _, version in adapters],
    }
    return [
        (f"omnictl-{name}".encode(), ",".join(quote(str(value), safe="") for value in values).encode())
        for name, values in fields.items()
        if values
    ]


async def _with_our_metrics(app: App, scope: Scope, receive: Any, send: Send) -> None:
    """Appends omnictl's metrics to the engine's. An engine that serves none of its own serves ours alone."""
    messages: list[Message] = []

    async def keep(message: Message) -> None:
        messages.append(message)

    # Without these headers the engine answers in uncompressed plain text, to which more can be appended.
    headers = [(name, value) for name, value in scope["headers"] if name not in (b"accept", b"accept-encoding")]
    await app({**scope, "headers": headers}, receive, keep)
    status = messages[0]["status"]
    if status in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
        theirs = b"".join(message.get("body", b"") for message in messages) if status == HTTPStatus.OK else b""
        await _respond(send, 200, b"text/plain; version=0.0.4; charset=utf-8", theirs + prometheus.exposition())
    else:
        for message in messages:
            await send(message)


async def _respond(send: Send, status: int, kind: bytes, body: bytes) -> None:
    headers = [(b"content-type", kind), (b"content-length", str(len(body)).encode())]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
