"""The adapters that a replica holds: which id each name leads to, and which ids no name does any more."""

from __future__ import annotations

from typing import NamedTuple

from omnictl.errors import Error, Reason
from omnictl.v1.types_pb2 import Lora


class Loaded(NamedTuple):
    adapter_id: int
    lora: Lora


class NamedAdapters:
    """A replica's adapters by name. `loras` and `ids` are replaced and never changed, so the gate can hold them."""

    def __init__(self) -> None:
        self.loras: dict[str, Lora] = {}
        self.ids: dict[str, int] = {}
        #: Ids that no name leads to, to unload once their requests end.
        self.retired: set[int] = set()
        #: What each name led to before its last update, where that has kept it for a rollback.
        self._previous: dict[str, Loaded] = {}

    def previous(self, name: str) -> Loaded:
        if name not in self._previous:
            advice = "pass keep_previous=True when you replace it"
            raise Error(Reason.WRONG_STATE, f"it has kept no earlier adapter {name!r} to return to; {advice}")
        return self._previous[name]

    def switch(self, adapter_id: int, lora: Lora, *, keep_previous: bool) -> None:
        """Points `lora.name` at `adapter_id`. The id that it led to before is kept for a rollback, or retired."""
        name = lora.name
        before = Loaded(self.ids[name], self.loras[name]) if name in self.ids else None
        self.remove(name)
        self.loras = self.loras | {name: lora}
        self.ids = self.ids | {name: adapter_id}
        self.retired.discard(adapter_id)  # a rollback returns to the id that was kept
        if before and keep_previous:
            self._previous[name] = before
            self.retired.discard(before.adapter_id)

    def remove(self, name: str) -> None:
        self.forget_previous(name)
        if name in self.ids:
            self.retired.add(self.ids[name])
            self.ids = {other: number for other, number in self.ids.items() if other != name}
            self.loras = {other: lora for other, lora in self.loras.items() if other != name}

    def forget_previous(self, name: str) -> None:
        if previous := self._previous.pop(name, None):
            self.retired.add(previous.adapter_id)
