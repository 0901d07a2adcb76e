"""Plain values as the protocol carries them. Those of collective RPC are JSON or bytes, and cannot run code."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from omnictl.errors import Error, Reason, as_error
from omnictl.v1.engine_service_pb2 import CollectiveRpcRequest, Value
from omnictl.v1.types_pb2 import InFlight, RankId

_TENSOR_ELEMENTS = 65536


def in_flight(mode: str | None) -> InFlight:
    if mode not in (None, "drain", "abort", "keep"):
        raise Error(Reason.INVALID_ARGUMENT, f"in_flight is drain, abort or keep, not {mode!r}")
    return InFlight.Value(f"IN_FLIGHT_{(mode or 'drain').upper()}")  # type: ignore[return-value]


def encode(value: object) -> Value:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return Value(data=bytes(value))
    try:
        return Value(json=json.dumps(value, default=_plain))
    except (TypeError, ValueError, RecursionError) as cause:
        raise Error(Reason.INVALID_ARGUMENT, f"{cause}; use JSON values, bytes or small tensors") from None


def decode(value: Value) -> Any:
    if value.WhichOneof("kind") != "json":
        return value.data if value.HasField("data") else None
    try:
        return json.loads(value.json)
    except (ValueError, RecursionError) as cause:
        raise Error(Reason.INVALID_ARGUMENT, f"{value.json[:40]!r} is not JSON ({cause}); quote a string") from None


def addresses(request: CollectiveRpcRequest, rank: RankId) -> bool:
    """Whether a collective RPC is meant for this rank."""
    return rank.stage in (request.stages or [rank.stage]) and rank.rank in (request.ranks or [rank.rank])


def invoke(method: Callable[..., object], request: CollectiveRpcRequest) -> Value:
    args = [decode(value) for value in request.args]
    kwargs = {name: decode(value) for name, value in request.kwargs.items()}
    try:
        result = method(*args, **kwargs)
        if isinstance(result, BaseException):
            raise result
    except (Exception, SystemExit) as exception:
        raise as_error(exception, Reason.METHOD_FAILED) from exception
    try:
        return encode(result)
    except Error as error:
        raise Error(Reason.METHOD_FAILED, f"{request.method} ran, but its result cannot be sent: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is not JSON")
    elements = value.numel() if hasattr(value, "numel") else getattr(value, "size", 0)
    if elements > _TENSOR_ELEMENTS:
        raise ValueError(f"a tensor of {elements:,} elements is over the limit of {_TENSOR_ELEMENTS:,}")
    return value.tolist()
