"""Which updates the weights are made of. A partial update gives two replicas one state only if the rest agrees."""

from __future__ import annotations

import hashlib
from collections.abc import Set
from typing import NamedTuple


class Lineage(NamedTuple):
    #: Oldest first, each update's id with the tensors that it was the last to write.
    parts: tuple[tuple[str, Set[str]], ...] = ()

    def without(self, written: Set[str]) -> Lineage:
        left = ((update_id, names - written) for update_id, names in self.parts if names is not written)
        return Lineage(tuple((update_id, names) for update_id, names in left if names))

    def after(self, update_id: str, written: Set[str]) -> Lineage:
        return Lineage((*self.without(written).parts, (update_id, written)))

    def number(self) -> int:
        ids = repr([update_id for update_id, _ in self.parts])
        return int.from_bytes(hashlib.sha256(ids.encode()).digest()[:8], "little")
