"""How the ranks of a trainer agree on an update.

They talk through their group's key-value store, and never run a collective. So every wait has our deadline, a slow
engine cannot trip the group's watchdog, and a rank that fails cannot pair with a collective in another's generator.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, located

T = TypeVar("T")

_FIRST_POLL, _SLOWEST_POLL = 0.0002, 0.01
_LEAVING_SECONDS = 2.0

_rounds: collections.defaultdict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class Round:
    """One try at one update. Every rank makes one, and takes the same steps. Rank 0 leads."""

    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise Error(Reason.INVALID_ARGUMENT, "process_group must be a torch ProcessGroup that this rank is in")
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._store = dist.distributed_c10d._get_process_group_store(group)
        start = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"omnictl/{start}/{next(_rounds[group.group_name])}/"
        self._keys = {"failed", "left"}
        self._followed: list[_Followed] = []
        self._left = False

    def gather(self, step: str, value: Any, deadline: Deadline) -> list[Any]:
        """The leader waits for every rank's value. The others go on, with an empty list."""
        self.post(f"{step}/{self.rank}", value)
        ranks = () if self.rank else range(self.size)
        return [self.wait(f"{step}/{rank}", deadline, rank) for rank in ranks]

    def post(self, key: str, value: Any) -> None:
        self._keys.add(key)
        self._store.set(self._prefix + key, json.dumps(value))

    def peek(self, key: str) -> Any:
        self._keys.add(key)
        return json.loads(self._store.get(self._prefix + key)) if self._store.check([self._prefix + key]) else None

    def wait(self, key: str, deadline: Deadline, rank: int = 0) -> Any:
        """Raises the round's failure, unless the value was posted before it."""
        pause = _FIRST_POLL
        while True:
            failure = self.peek("failed")
            if (value := self.peek(key)) is not None:
                return value
            if failure:
                raise Error(Reason[failure[0]], failure[1])
            if any([followed.catch_up() for followed in self._followed]):  # noqa: C419
                pause = _FIRST_POLL
            deadline.check(f"trainer rank {rank}, which must make the same call")
            time.sleep(pause)
            pause = min(pause * 1.2, _SLOWEST_POLL)

    def check(self) -> None:
        if failure := self.peek("failed"):
            raise Error(Reason[failure[0]], failure[1])

    def in_step(self, items: Iterator[T]) -> Iterator[T]:
        """The leader's iterator. The other ranks advance theirs while they wait, as far as the leader has."""
        key = f"pulled/{len(self._followed)}"
        self._followed.append(_Followed(self, key, iter(()) if not self.rank else items))
        return iter(()) if self.rank else self._pulling(key, items)

    def fail(self, exception: BaseException) -> Error:
        """Tells the others. Returns the round's first failure, so that all ranks raise the same."""
        error = located(as_error(exception, Reason.ABORTED), f"trainer rank {self.rank}")
        if self._left:
            return error
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            told = json.dumps([error.reason.name, error.message])
            reason, message = json.loads(self._store.compare_set(self._prefix + "failed", "", told))
            return Error(Reason[reason], message)
        return error

    def leave(self) -> None:
        """The leader, which may host the store, gives the others a moment to read the outcome."""
        if self._left:
            return
        self._left, deadline = True, Deadline(_LEAVING_SECONDS)
        with contextlib.suppress(RuntimeError):
            count = self._store.add(self._prefix + "left", 1)
            while not self.rank and count < self.size and deadline.left():
                time.sleep(_FIRST_POLL)
                count = self._store.add(self._prefix + "left", 0)
            for key in self._keys if not self.rank and count == self.size else ():
                self._store.delete_key(self._prefix + key)

    def _pulling(self, key: str, items: Iterator[T]) -> Iterator[T]:
        for count in itertools.count(1):
            self.check()
            self.post(key, count)
            try:
                yield next(items)
            except StopIteration:
                return


class _Followed:
    def __init__(self, round_: Round, key: str, items: Iterator[Any]) -> None:
        self._peek, self._key, self._items, self._count = round_.peek, key, items, 0

    def catch_up(self) -> bool:
        due = (self._peek(self._key) or 0) - self._count
        collections.deque(itertools.islice(self._items, due), maxlen=0)
        self._count += due
        return due > 0
