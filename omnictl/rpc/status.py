"""An `Error` as a gRPC status with a google.rpc.ErrorInfo, and back."""

from __future__ import annotations

import re
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from omnictl.errors import Error, Reason, located, out_of_descriptors

_DOMAIN = "omnictl"
_DETAILS = "grpc-status-details-bin"
# The text travels twice, once escaped, and past 8 KB of metadata gRPC replaces the status with RESOURCE_EXHAUSTED.
_TEXT_BYTES = 1600

#: The reason and the message for a status that did not come from omnictl.
_WITHOUT_DETAILS = {
    grpc.StatusCode.DEADLINE_EXCEEDED: (Reason.TIMEOUT, "no answer to {method} in time; check its status"),
    grpc.StatusCode.CANCELLED: (Reason.UNREACHABLE, "the connection was closed during {method}"),
    grpc.StatusCode.UNIMPLEMENTED: (
        Reason.UNIMPLEMENTED,
        "it has no {method}, so it is another gRPC server or an older omnictl; give the address of omnictl's --listen",
    ),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (Reason.LIMIT_EXCEEDED, "{details}"),
}
_HTTP = re.compile(r"http1\.x server|Failed parsing HTTP/2|Expected SETTINGS frame")


class WrongServer(Error):
    """What answers at the address is not a gRPC server, so waiting will not help."""


class NotListening(Error):
    """The host answers, and nothing listens at the address yet."""


def fail(context: Any, error: Error) -> None:
    """Makes `error` the call's status."""
    code = grpc.StatusCode[error.reason.code]
    text = error.message.encode(errors="replace")
    if len(text) > _TEXT_BYTES:  # the way out is at the end
        text = text[: _TEXT_BYTES - 400] + b" ... " + text[-395:]
    status = status_pb2.Status(code=code.value[0], message=text.decode(errors="ignore"))
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason.name, domain=_DOMAIN))
    context.set_trailing_metadata([(_DETAILS, status.SerializeToString())])
    context.set_code(code)
    context.set_details(status.message)


def error_of(call: Any, method: str, peer: str) -> Error:
    """The `Error` that a failed gRPC call stands for. Its message names the peer."""
    for key, value in call.trailing_metadata() or ():
        if key == _DETAILS:
            status, info = status_pb2.Status.FromString(value), error_details_pb2.ErrorInfo()
            if any(detail.Unpack(info) for detail in status.details) and info.domain == _DOMAIN:
                return located(Error(Reason.__members__.get(info.reason, Reason.INTERNAL), status.message), peer)
    if call.code() == grpc.StatusCode.UNAVAILABLE:
        return _unreachable(call.details() or "", peer)
    reason, text = _WITHOUT_DETAILS.get(call.code(), (Reason.INTERNAL, "{method} failed: {details}"))
    return located(Error(reason, text.format(method=method, details=call.details())), peer)


def _unreachable(details: str, peer: str) -> Error:
    """gRPC has one status code for every failure to connect, so only its text tells the cause."""
    if "Too many open files" in details:
        return located(out_of_descriptors(), peer)
    kind, cause = Error, details.rpartition("last error: ")[2]
    advice = (
        "check that it runs, that this is omnictl's port and not the engine's HTTP port, and that TLS settings agree"
    )
    if "Connection refused" in details or "No such file" in details:
        kind, cause = NotListening, "connection refused" if "refused" in details else "no such socket"
        advice = "check that it runs, was started by `omnictl launch` or attach, and listens on this address"
    elif _HTTP.search(details):
        kind, cause = WrongServer, "it does not speak gRPC"
        advice = (
            "if this is the engine's HTTP port, start the engine by `omnictl launch` and give the address of its "
            "--listen (127.0.0.1:7700 by default)"
        )
    return kind(Reason.UNREACHABLE, f"{peer}: unreachable ({cause}); {advice}")
