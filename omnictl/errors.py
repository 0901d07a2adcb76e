"""The one exception that omnictl raises, and its reasons."""

from __future__ import annotations

import enum
import errno
import resource
from collections.abc import Iterable

from omnictl.v1.types_pb2 import Failure


class Reason(str, enum.Enum):
    """Why a call failed. Each compares equal to its name, which is also its `ErrorInfo.reason`."""

    #: The name of the reason's gRPC status code.
    code: str

    def __new__(cls, name: str, code: str) -> Reason:
        reason = str.__new__(cls, name)
        reason._value_, reason.code = name, code
        return reason

    def __str__(self) -> str:
        return self.name

    INVALID_ARGUMENT = "INVALID_ARGUMENT", "INVALID_ARGUMENT"
    UNKNOWN_TENSOR = "UNKNOWN_TENSOR", "INVALID_ARGUMENT"
    DUPLICATE_TENSOR = "DUPLICATE_TENSOR", "INVALID_ARGUMENT"
    MISSING_TENSOR = "MISSING_TENSOR", "INVALID_ARGUMENT"
    SHAPE_MISMATCH = "SHAPE_MISMATCH", "INVALID_ARGUMENT"
    DTYPE_MISMATCH = "DTYPE_MISMATCH", "INVALID_ARGUMENT"
    NOT_FINITE = "NOT_FINITE", "INVALID_ARGUMENT"
    BAD_CHECKPOINT = "BAD_CHECKPOINT", "INVALID_ARGUMENT"
    BAD_ADAPTER = "BAD_ADAPTER", "INVALID_ARGUMENT"
    UPDATE_ID_REUSED = "UPDATE_ID_REUSED", "ALREADY_EXISTS"
    UNKNOWN_COMPONENT = "UNKNOWN_COMPONENT", "NOT_FOUND"
    UNKNOWN_ADAPTER = "UNKNOWN_ADAPTER", "NOT_FOUND"
    UNKNOWN_METHOD = "UNKNOWN_METHOD", "NOT_FOUND"
    UNKNOWN_UPDATE = "UNKNOWN_UPDATE", "NOT_FOUND"
    MANIFEST_UNKNOWN = "MANIFEST_UNKNOWN", "FAILED_PRECONDITION"
    STALE_VERSION = "STALE_VERSION", "FAILED_PRECONDITION"
    SOURCE_CHANGED = "SOURCE_CHANGED", "FAILED_PRECONDITION"
    ASLEEP = "ASLEEP", "FAILED_PRECONDITION"
    NOT_READY = "NOT_READY", "FAILED_PRECONDITION"
    WRONG_STATE = "WRONG_STATE", "FAILED_PRECONDITION"
    USE_REPLICA = "USE_REPLICA", "FAILED_PRECONDITION"
    NO_TRANSPORT = "NO_TRANSPORT", "FAILED_PRECONDITION"
    FORKED = "FORKED", "FAILED_PRECONDITION"
    BUSY = "BUSY", "ABORTED"
    ABORTED = "ABORTED", "ABORTED"
    TRANSFER_FAILED = "TRANSFER_FAILED", "ABORTED"
    WRITE_FAILED = "WRITE_FAILED", "DATA_LOSS"
    DIGEST_MISMATCH = "DIGEST_MISMATCH", "DATA_LOSS"
    METHOD_FAILED = "METHOD_FAILED", "UNKNOWN"
    ENGINE_FAILED = "ENGINE_FAILED", "INTERNAL"
    INTERNAL = "INTERNAL", "INTERNAL"
    UNREACHABLE = "UNREACHABLE", "UNAVAILABLE"
    WORKER_LOST = "WORKER_LOST", "UNAVAILABLE"
    TIMEOUT = "TIMEOUT", "DEADLINE_EXCEEDED"
    OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN", "DEADLINE_EXCEEDED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY", "RESOURCE_EXHAUSTED"
    LIMIT_EXCEEDED = "LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED"
    UNAUTHENTICATED = "UNAUTHENTICATED", "UNAUTHENTICATED"
    PATH_NOT_ALLOWED = "PATH_NOT_ALLOWED", "PERMISSION_DENIED"
    UNIMPLEMENTED = "UNIMPLEMENTED", "UNIMPLEMENTED"


class Error(Exception):
    """A failure. `reason` is stable; the message names the cause and the way out."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def located(error: Error, place: str) -> Error:
    """The same error, saying where it happened."""
    return error if error.message.startswith(f"{place}: ") else Error(error.reason, f"{place}: {error.message}")


def as_error(exception: BaseException, reason: Reason = Reason.INTERNAL) -> Error:
    """Gives `reason` to an exception that has none."""
    if isinstance(exception, Error):
        return exception
    if isinstance(exception, OSError) and exception.errno in (errno.EMFILE, errno.ENFILE):
        return out_of_descriptors()
    if isinstance(exception, MemoryError) or type(exception).__name__ == "OutOfMemoryError":
        reason = Reason.OUT_OF_MEMORY
    return Error(reason, f"{type(exception).__name__}: {exception}")


def out_of_descriptors() -> Error:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Error(
        Reason.LIMIT_EXCEEDED,
        f"this process has no file descriptors left (too many open files; its limit is {limit}); "
        "close some, or raise the limit with `ulimit -n`",
    )


def to_failure(error: Error) -> Failure:
    return Failure(reason=error.reason.name, message=error.message)


def from_failure(failure: Failure) -> Error:
    return Error(Reason.__members__.get(failure.reason, Reason.INTERNAL), failure.message)


def printable(text: str) -> str:
    """Quotes a caller's name or id if it could break a line of a log, or reach a terminal as a command."""
    return text if text.isprintable() else repr(text)


def listing(names: Iterable[str], limit: int = 8) -> str:
    """The first few names and a count of the rest, for a message."""
    every = list(names)
    shown = ", ".join(map(printable, every[:limit]))
    return shown if len(every) <= limit else f"{shown} and {len(every) - limit} more"
