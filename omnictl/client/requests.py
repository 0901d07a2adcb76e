"""Turns the caller's arguments into messages, and refuses invalid ones."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from omnictl.client.results import OnEngine
from omnictl.deadline import DEFAULT_SECONDS
from omnictl.errors import Error, Reason
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.values import in_flight

_LEAST_STAGING = 32
_OPTION_FIELDS = {bool: "flag", int: "number", str: "text"}


@dataclasses.dataclass(frozen=True)
class UpdateArguments:
    """One update as the caller asked for it: what the replicas are told, and how the tensors are to travel."""

    update: pb.Update
    #: Ignored if `update` names its own. For an adapter, a function that returns its config and tensors.
    source: Any = None
    merge: bool | None = None
    transport: str = "auto"
    delta: bool = False
    min_replicas: int = 0
    max_staging_bytes: int | None = None
    progress: Callable[[int, int | None], None] | None = None
    ignore: Sequence[str] = ()
    seconds: float = DEFAULT_SECONDS
    called_at: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if not isinstance(self.min_replicas, int) or not 0 <= self.min_replicas < 1 << 32:
            raise Error(Reason.INVALID_ARGUMENT, f"min_replicas is a count, not {self.min_replicas!r}")
        budget = self.max_staging_bytes
        if budget is not None and not (isinstance(budget, int) and budget >= _LEAST_STAGING):
            raise Error(Reason.INVALID_ARGUMENT, f"max_staging_bytes is an int of {_LEAST_STAGING} or more: {budget!r}")


def update(
    source: object,
    mode: str | None,
    engine_options: Mapping[str, Any] | None,
    grace: float | None = None,
    **fields: Any,
) -> pb.Update:
    """Builds an update's message. `mode` is the caller's `in_flight`, and `fields` are the message's own."""
    message = pb.Update(in_flight=in_flight(mode))
    if grace is not None:
        if isinstance(grace, bool) or not isinstance(grace, (int, float)) or not grace >= 0:
            raise Error(Reason.INVALID_ARGUMENT, f"grace is a number of seconds, not {grace!r}")
        message.grace_seconds = grace
    for name, value in fields.items():
        with checked(name):
            message.MergeFrom(pb.Update(**{name: value}))
    if isinstance(source, OnEngine):
        with checked("OnEngine's path"):
            message.path = os.fspath(source.path)
    with checked("engine_options"):
        for name, value in (engine_options or {}).items():
            if type(value) not in _OPTION_FIELDS:
                raise Error(Reason.INVALID_ARGUMENT, f"engine_options[{name!r}] is a bool, int or str, not {value!r}")
            message.engine_options.add(name=name, **{_OPTION_FIELDS[type(value)]: value})
    return message


def peft_config(config: Any) -> str:
    if config is None:
        return ""
    from omnictl.sources.lora_config import as_config

    return json.dumps(as_config(config))


def listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, (str, bytes, int, Mapping)):
        raise Error(Reason.INVALID_ARGUMENT, f"{name} must be a list; put the one value in a list")
    with checked(name):
        return [] if values is None else list(values)


@contextlib.contextmanager
def checked(what: str) -> Iterator[None]:
    """Reports a value that protobuf refuses within the block as the caller's invalid argument `what`."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as cause:
        raise Error(Reason.INVALID_ARGUMENT, f"{what} has a wrong type or value: {cause}") from None
