"""What a request needs on its way past the gate: its adapter's id, and cache keys that belong to the live weights."""

from __future__ import annotations

import dataclasses
import functools
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from omnictl.shim import Engine, Replica, Settings, Ticket
from omnictl.shim.errors import Error, Reason
from omnictl.shim.http import answering_with, http_status
from omnictl.shim.own_routes import OwnRoutes
from omnictl_vllm.beam_search import SEARCH
from omnictl_vllm.compat import GracefulHTTPError, LoRARequest

#: Added to our adapter ids. vLLM numbers its own adapters from 1, and keeps ids in 32 bits.
ID_BASE = 1 << 30
#: As a `LoRARequest`'s path, says that the name is one of omnictl's adapters.
BY_NAME = "omnictl"


class Refused(Error, GracefulHTTPError):
    """An `Error` of the kind that vLLM lets through to a Python caller, and answers over HTTP with its status."""

    def __init__(self, reason: Reason, message: str) -> None:
        Exception.__init__(self, reason, message)
        self.reason, self.message = reason, message
        self.http_status = http_status(reason)


def lora_request(name: str, adapter_id: int, issuer: str = "") -> LoRARequest:
    """What the engine gets in place of the caller's request.

    vLLM compares adapters by name, and an old and a new adapter of one name can share a batch, so the name holds the
    id. It keys its caches with the name and the path, and replicas that share a cache do not agree on
    ids, so the path holds the `issuer`.
    """
    return LoRARequest(f"{name}@{adapter_id}", ID_BASE + adapter_id, f"{BY_NAME}:{issuer}")


def is_resolved(request: Any) -> bool:
    """Whether `request` was made by `lora_request`."""
    return request is not None and request.lora_path.startswith(f"{BY_NAME}:")


class Admission:
    """Passes the requests of an `AsyncLLM`, an `LLMEngine` or an `AsyncOmni` through the gate.

    It stays in place after its replica has closed.
    """

    def __init__(self, front: Any, refused: type[Refused] = Refused) -> None:
        earlier: Admission | None = getattr(front, "_omnictl_admission", None)
        if earlier and earlier.replica:
            raise Error(Reason.WRONG_STATE, f"omnictl is already attached to this engine, at {earlier.replica.address}")
        self._front = front
        self._earlier = earlier
        #: None before the replica has started and after it has closed, when requests go straight to the engine.
        self.replica: Replica | None = None
        #: Why the replica was not ready when it closed. The weights may be half written, so nothing is served.
        self.closed_unready = ""
        #: Every name that one of our adapters has had.
        self.names: set[str] = set()
        self.own = OwnRoutes()
        self._refused = refused
        self._issuer = uuid.uuid4().hex
        self._salt = ""

    def open(self, engine: Engine, settings: Settings, *, wait: bool = True) -> Replica:
        """Starts the replica. If an earlier one was closed while not ready, the new one waits for weights."""
        if self._earlier and self._earlier.closed_unready:
            settings = dataclasses.replace(settings, wait_for_weights=True)
            self.closed_unready = self._earlier.closed_unready  # This stays set if the new replica fails to start.
        replica = self.replica = self.own.replica = _Replica(self, engine, settings, wait)
        if self._earlier:
            self._earlier.closed_unready = ""  # The requests that this admission lets in pass the earlier one too.
        self._front._omnictl_admission = self
        return replica

    def adapter_in(self, request: Any, replica: Replica | None) -> str | None:
        """The name that the gate must resolve, or refuse. None leaves the `LoRARequest` to the engine."""
        if replica is None and self.closed_unready:
            cause = self.closed_unready
            message = f"omnictl was closed while the engine was not ready ({cause}); attach and send the weights"
            raise self._refused(Reason.NOT_READY, message)
        if request is None:
            return None
        name, path = request.lora_name, request.lora_path
        # The engine dies when a request's adapter cannot be loaded, so a name that is gone must never reach it.
        ours = path == BY_NAME or (name in self.names and not os.path.isdir(path))
        if replica is not None:
            # A request that was copied from an output holds an id that may be gone, and would get the base model.
            return name if ours or replica.gate.knows(name) or is_resolved(request) else None
        if ours:
            message = f"the engine has no adapter named {name!r}, as omnictl was closed; attach and add it again"
            raise self._refused(Reason.UNKNOWN_ADAPTER, message)
        return None

    async def enter(self, replica: Replica, adapter: str | None, abort: Callable[[], None]) -> Ticket:
        try:
            if search := SEARCH.get():
                return answering_with(await search.enter(replica, adapter, abort))
            return answering_with(await replica.gate.enter_async(adapter, abort))
        except Error as error:
            raise self._refused(error.reason, error.message) from None

    def resolved(self, name: str | None, adapter_id: int) -> LoRARequest:
        return lora_request(name or "", adapter_id, self._issuer)

    def retire_caches(self) -> None:
        """Changes the keys of the prefix and encoder caches.

        That costs no call to the engine, whose own reset walks every block and fails while any request runs. It also
        hides what a kept request goes on to publish.
        """
        self._salt = uuid.uuid4().hex

    def salt(self, request: Any) -> None:
        """Adds the current salt to a request's cache keys.

        This goes on after the replica has closed, or requests would meet what was cached before the first update.
        """
        if salt := self._salt:
            request.cache_salt = salt + (request.cache_salt or "")
            if request.mm_features:
                # New objects, since the samples of one request share them. The processor's cache goes by `mm_hash`,
                # and holds nothing that depends on the weights.
                request.mm_features = [
                    dataclasses.replace(
                        feature, identifier=salt + feature.identifier, mm_hash=feature.mm_hash or feature.identifier
                    )
                    for feature in request.mm_features
                ]

    def is_open(self) -> bool:
        return self.replica is not None


class _Replica(Replica):
    """A replica that tells its admission whether it was ready when it closed."""

    def __init__(self, admission: Admission, engine: Engine, settings: Settings, wait: bool) -> None:
        self._admission = admission
        super().__init__(engine, settings, wait=wait)

    def close(self) -> None:
        if self._admission.replica is self and self.started.done() and not self.started.exception():
            refusal = self.gate.refusal()
            self._admission.closed_unready = refusal.message if refusal and refusal.reason == Reason.NOT_READY else ""
        super().close()


def after(first: Callable[..., None], then: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """A coroutine function that gives its arguments to `first`, and then to `then`."""

    @functools.wraps(then)
    async def both(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return await then(*args, **kwargs)

    return both
