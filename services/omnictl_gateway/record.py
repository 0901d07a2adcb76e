"""Which weights and adapters are the fleet's. It is learnt from the replicas' statuses and stored nowhere."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

from omnictl.v1.engine_service_pb2 import ReplicaStatus
from omnictl.v1.weight_service_pb2 import LoraTarget, Update

#: The key of the weights. An adapter's key is its name, which is never empty.
WEIGHTS = ""
_REMEMBERED = 4096


@dataclasses.dataclass(frozen=True)
class Edition:
    """One state of the weights or of an adapter."""

    version: int
    update_id: str
    #: The update that loads it again, where it came from files.
    reload: Update | None = dataclasses.field(default=None, compare=False)


#: By key and edition, what came after it. None is an adapter's removal.
Successors = dict[tuple[str, Edition], Edition | None]


def editions(status: ReplicaStatus | None) -> dict[str, Edition]:
    """What updates have put into a replica."""
    if status is None:
        return {}
    found = {}
    if status.header.update_id:
        found[WEIGHTS] = _edition(status.header.version, status.header.update_id, status.path, status.digest)
    for it in status.loras:
        found[it.name] = edition = _edition(it.version, it.update_id, it.path, it.digest)
        if edition.reload:
            edition.reload.component = it.component
            edition.reload.lora.CopyFrom(LoraTarget(name=it.name, peft_config=it.peft_config, adapter=it.adapter))
    return found


def _edition(version: int, update_id: str, path: str, digest: int) -> Edition:
    reload = Update(update_id=update_id, version=version, rewind=True, path=path, digest=digest) if path else None
    return Edition(version, update_id, reload)


class Record:
    def __init__(self) -> None:
        #: Replaced as a whole on each change, so that any thread may read it.
        self.current: dict[str, Edition] = {}
        #: An update that this gateway has just committed. It is the fleet's whatever its version.
        self.committed = ""
        self._superseded: collections.deque[tuple[str, Edition]] = collections.deque(maxlen=_REMEMBERED)

    def learn(self, sightings: Sequence[tuple[ReplicaStatus | None, ReplicaStatus]]) -> None:
        """Takes each replica's previous status, if it is of the same incarnation, and its present one."""
        votes = collections.Counter(now.header.update_id for _, now in sightings)
        for before, now in sorted(sightings, key=lambda it: -votes[it[1].header.update_id]):
            old, new = editions(before), editions(now)
            for key in old.keys() | new.keys():
                if self._replaces(key, old.get(key), new.get(key), now.behind):
                    self.set(key, new.get(key))

    def outdate(self, successors: Successors) -> None:
        """Takes it that these editions are past, whatever their versions."""
        for key, edition in successors:
            passed: list[Edition | None] = [edition]
            while (last := passed[-1]) and (key, last) in successors and last not in passed[:-1]:
                passed.append(successors[key, last])
            if last in passed[:-1]:  # replicas applied two updates in opposite orders, so neither is the later
                continue
            if self.current.get(key) == edition:
                self.set(key, last)
            elif (key, edition) not in self._superseded:
                self._superseded.append((key, edition))

    def set(self, key: str, edition: Edition | None) -> None:
        if key in self.current:
            self._superseded.append((key, self.current[key]))
        self.committed = ""
        others = {other: it for other, it in self.current.items() if other != key}
        self.current = others | ({key: edition} if edition else {})

    def _replaces(self, key: str, old: Edition | None, new: Edition | None, behind: bool) -> bool:
        ours = self.current.get(key)
        if new in (old, ours):
            return False
        if ours is not None and old == ours:  # it was up to date, so this is later: a rewind and a removal too
            return True
        if new is None or (key == WEIGHTS and behind) or (key, new) in self._superseded:
            return False
        return ours is None or new.version > ours.version or new.update_id == self.committed
