"""What a request needs on its way past the gate: its adapter's id, and cache keys that belong to the live weights."""

from __future__ import annotations

import dataclasses
import os
import uuid
from collections.abc import Iterable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from vllm.exceptions import GracefulHTTPError
from vllm.lora.request import LoRARequest

from omnictl.errors import Error, Reason

if TYPE_CHECKING:
    from omnictl.shim import Replica

#: Added to our adapter ids. vLLM numbers its own adapters from 1, and keeps ids in 32 bits.
ID_BASE = 1 << 30
#: As a `LoRARequest`'s path, says that the name is one of omnictl's adapters.
BY_NAME = "omnictl"

_STATUS = {Reason.UNKNOWN_ADAPTER: HTTPStatus.NOT_FOUND, Reason.USE_REPLICA: HTTPStatus.CONFLICT}


class Refused(Error, GracefulHTTPError):
    """vLLM lets this kind of exception through to a Python caller, and gives an HTTP caller its status."""

    def __init__(self, reason: Reason, message: str) -> None:
        Exception.__init__(self, reason, message)
        self.reason, self.message = reason, message
        self.http_status = _STATUS.get(reason, HTTPStatus.SERVICE_UNAVAILABLE)


def lora_request(name: str, adapter_id: int) -> LoRARequest:
    """What the engine gets in place of the caller's request.

    vLLM compares adapters by name, and keys its caches with the name and the path. An old and a new adapter of one
    name can share a batch, so both hold the id.
    """
    return LoRARequest(f"{name}@{adapter_id}", ID_BASE + adapter_id, f"{BY_NAME}:{adapter_id}")


def is_resolved(request: Any) -> bool:
    """Whether `lora_request` made this."""
    return request is not None and request.lora_path.startswith(f"{BY_NAME}:")


class Names:
    """Tells omnictl's adapters from vLLM's own."""

    def __init__(self) -> None:
        self._ever: set[str] = set()

    def remember(self, names: Iterable[str]) -> None:
        self._ever.update(names)

    def ours(self, request: Any, replica: Replica) -> str | None:
        """The name that the gate must resolve, or refuse. None leaves the request to vLLM."""
        if request is None:
            return None
        name, path = request.lora_name, request.lora_path
        # vLLM dies when a request's adapter cannot be loaded, so a removed name must never reach it.
        removed = name in self._ever and not os.path.isdir(path)
        return name if path == BY_NAME or replica.gate.knows(name) or removed else None


class Salt:
    """Retires the prefix and encoder caches by changing their keys.

    That costs no call to the engine, whose own reset walks every block and fails while any request runs. It also
    hides what a kept request goes on to publish.
    """

    def __init__(self) -> None:
        self._value = ""

    def change(self) -> None:
        self._value = uuid.uuid4().hex

    def apply(self, request: Any) -> None:
        if salt := self._value:
            request.cache_salt = salt + (request.cache_salt or "")
            if request.mm_features:
                # New objects, since the samples of one request share them. The processor's cache goes by `mm_hash`,
                # and holds nothing that depends on the weights.
                request.mm_features = [
                    dataclasses.replace(it, identifier=salt + it.identifier, mm_hash=it.mm_hash or it.identifier)
                    for it in request.mm_features
                ]
