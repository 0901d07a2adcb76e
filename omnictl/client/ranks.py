"""How the ranks of a trainer talk during one update.

They use their group's key-value store, and never run a collective. So every wait has our deadline, a slow engine cannot
trip the group's watchdog, and a rank that fails cannot pair with a collective in another's generator.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, listing, located

Pairs = Iterator[tuple[str, Any]]

_FIRST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.01
#: All ranks poll one store. Beyond so many ranks the pauses stretch in proportion, so the store's load stays the same.
_FEW_RANKS = 16
_MOST_STRETCH = 32
_LEAVING_SECONDS = 2.0


class Ranks:
    """One rank's end of the messages of one update. Every rank takes the same steps, and rank 0 leads.

    The leader numbers the update, and the others join the one that is open. So a rank that has missed a call is in step
    again at the next.
    """

    def __init__(self, group: Any, deadline: Deadline) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise Error(Reason.INVALID_ARGUMENT, "process_group must be a torch ProcessGroup that this rank is in")
        self.rank, self.size = group.rank(), group.size()
        self.deadline = deadline
        #: The other ranks that go through an iterator, and those of them that only keep up with the leader.
        self.streaming: Sequence[int] = ()
        self.paced: Sequence[int] = ()
        self._store = dist.distributed_c10d._get_process_group_store(group)
        self._root = f"omnictl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/"
        self._keys: set[str] = set()
        self._streams: list[_Stream] = []
        self._try = 0
        self._left = False
        if self.rank:
            self._join()
            return
        self._number = self._store.add(self._root + "update", 1)
        self._store.set(self._root + "open", str(self._number))
        try:
            try:  # one rank's early failure does not end this wait, or a rank that joins later would not hear of it
                for rank in range(1, self.size):
                    for _ in self.polling(f"trainer rank {rank}, which must make the same call"):
                        if self.peek(f"joined/{rank}"):
                            break
            finally:
                self._store.set(self._root + "open", "0")
        except BaseException as exception:
            self.fail(exception)
            raise

    def try_again(self) -> None:
        """Starts a new attempt, after a failure that every rank has raised."""
        self._try += 1

    def gather(self, step: str, value: Any) -> list[Any]:
        """Returns every rank's value on the leader. The other ranks do not wait, and get an empty list."""
        self.post(f"{step}/{self.rank}", value)
        return [] if self.rank else [self.wait(f"{step}/{rank}", rank) for rank in range(self.size)]

    def broadcast(self, step: str, value: Any) -> Any:
        """Every rank gets the leader's value."""
        if self.rank:
            return self.wait(step)
        self.post(step, value)
        return value

    def scatter(self, step: str, values: Sequence[Any]) -> Any:
        """Each rank gets its own of the leader's values."""
        if self.rank:
            return self.wait(f"{step}/{self.rank}")
        for rank in range(1, self.size):
            self.post(f"{step}/{rank}", values[rank])
        return values[0]

    def post(self, key: str, value: Any) -> None:
        self._store.set(self._key(key), json.dumps(value))

    def peek(self, key: str) -> Any:
        """Returns what has been posted under `key`, or None."""
        key = self._key(key)
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def wait(self, key: str, rank: int = 0) -> Any:
        """Returns what `rank` posts. Raises the update's failure, unless the value was posted before it."""
        for _ in self.polling(f"trainer rank {rank}, which must make the same call"):
            failure = self.peek("failed")
            value = self.peek(key)
            if value is not None:
                return value
            if failure:
                raise Error(Reason[failure[0]], failure[1])

    def polling(self, waiting_for: str) -> Iterator[None]:
        """Yields until the deadline, with ever longer pauses, and keeps up with the leader's iterators meanwhile.

        A store cannot wait for one of several keys, and a wait in it would block the trainer's other threads.
        """
        stretch = min(max(1, self.size / _FEW_RANKS), _MOST_STRETCH) if self.rank else 1
        pause = _FIRST_PAUSE
        while True:
            yield
            if self.rank:
                for stream in self._streams:
                    if stream.keep_up():
                        pause = _FIRST_PAUSE
            self.deadline.check(waiting_for)
            time.sleep(pause * stretch)
            pause = min(pause * 1.1, _LONGEST_PAUSE)

    def check(self) -> None:
        """Raises the update's failure, if any rank has posted one."""
        if failure := self.peek("failed"):
            raise Error(Reason[failure[0]], failure[1])

    def in_step(self, pairs: Pairs) -> Pairs:
        """Wraps the iterator of a rank that sends. A rank that does not send goes through `pairs` while it waits."""
        stream = _Stream(self, f"stream/{len(self._streams)}", pairs)
        self._streams.append(stream)
        return stream.sent()

    def fail(self, exception: BaseException) -> Error:
        """Tells the other ranks of a failure. Returns the update's first one, so that all ranks raise the same."""
        error = located(as_error(exception, Reason.ABORTED), f"trainer rank {self.rank}")
        if self._left:
            return error
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            told = json.dumps([error.reason.name, error.message])
            reason, message = json.loads(self._store.compare_set(self._key("failed"), "", told))
            return Error(Reason[reason], message)
        return error

    def leave(self) -> None:
        """Ends this rank's part.

        The leader, which may host the store, gives the others a moment to read the outcome.
        """
        if self._left:
            return
        self.fail(Error(Reason.ABORTED, "it has left the update without committing it"))
        self._left = True
        self._streams = []
        deadline = Deadline(_LEAVING_SECONDS)
        left = f"{self._root}{self._number}/left"
        self._keys.add(left)
        with contextlib.suppress(RuntimeError):
            count = self._store.add(left, 1)
            while not self.rank and count < self.size and deadline.left():
                time.sleep(_FIRST_PAUSE)
                count = self._store.add(left, 0)
            if not self.rank and count == self.size:
                for key in self._keys:
                    self._store.delete_key(key)

    def _key(self, name: str) -> str:
        key = f"{self._root}{self._number}/{self._try}/{name}"
        self._keys.add(key)
        return key

    def _join(self) -> None:
        for _ in self.polling("trainer rank 0, which must make the same call"):
            if self._store.check([self._root + "open"]):
                self._number = self._open_update()
                # The leader may be deleting the keys of an update that this rank has left. So reading one could fail
                # or block, and an update that has just ended would seem new too.
                is_new = self._number and not self._store.check([self._key(f"joined/{self.rank}")])
                if is_new and self._open_update() == self._number:
                    self.post(f"joined/{self.rank}", True)
                    return

    def _open_update(self) -> int:
        return int(self._store.get(self._root + "open"))


class _Stream:
    """An iterator that every rank has. It may run collectives, so no rank may get ahead of one that has stopped."""

    def __init__(self, ranks: Ranks, key: str, pairs: Pairs) -> None:
        self._ranks = ranks
        self._key = key
        self._pairs = pairs
        self._names: list[str] = []
        self._pulls = 0
        self._reported = False

    def sent(self) -> Pairs:
        """Yields the pairs. At their end, the leader checks that the other ranks have yielded the same names."""
        ranks = self._ranks
        paces = not ranks.rank and bool(ranks.paced)
        for count in itertools.count(1):
            if paces:
                ranks.check()
                ranks.post(f"{self._key}/pulls", count)
            pair = next(self._pairs, None)
            if pair is None:
                break
            self._names.append(pair[0])
            yield pair
            del pair
        if ranks.rank:
            self._report()
            return
        ranks.post(f"{self._key}/ended", True)
        agreeing = (self._summary(), "")
        others = [str(rank) for rank in ranks.streaming if ranks.wait(f"{self._key}/{rank}", rank) not in agreeing]
        if others:
            raise other_tensors(others)

    def keep_up(self) -> bool:
        """Pulls as many pairs as the leader has, on another rank. Returns whether there were any to pull."""
        ranks = self._ranks
        if self._reported:
            return False
        ended = ranks.peek(f"{self._key}/ended")
        due = 0
        if ranks.rank in ranks.paced:
            due = (ranks.peek(f"{self._key}/pulls") or self._pulls) - self._pulls
            self._names += [name for name, _ in itertools.islice(self._pairs, due)]
            self._pulls += due
        if ended:
            self._report()
        return due > 0

    def _report(self) -> None:
        if not self._reported:
            self._ranks.post(f"{self._key}/{self._ranks.rank}", self._summary())
        self._reported = True

    def _summary(self) -> str:
        """Hashes the names so far. The result is empty for a rank that only takes part in the collectives."""
        return hashlib.sha256("\0".join(self._names).encode()).hexdigest() if self._names else ""


def other_tensors(ranks: Sequence[str]) -> Error:
    return Error(
        Reason.INVALID_ARGUMENT,
        f"rank {listing(ranks)} has other tensors than rank 0, and they would be left out; a generator must yield the "
        "whole model on every rank, so pass each pipeline stage as a module or a mapping",
    )
