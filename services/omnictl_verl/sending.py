"""What the colocated and the standalone sender share."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import omnictl

#: verl's own bucket is larger by default. A colocated worker maps it at every update, which costs more than it gains.
_LARGEST_BUFFER = 960 << 20


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Where a replica listens."""

    address: str
    token: str = dataclasses.field(repr=False)
    #: Whether the trainer's model can be sent as it is.
    takes_shards = True

    def send(self, fleet: omnictl.Fleet, pairs: Iterable[Any], budget: int) -> None:
        """Sends what verl's checkpoint engine was given, to replicas like this one."""
        fleet.update_weights(pairs, max_staging_bytes=budget)


def staging_bytes(bucket_bytes: int) -> int:
    return min(bucket_bytes, _LARGEST_BUFFER)


@contextlib.contextmanager
def run_to_the_end(weights: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """Exhausts `weights` when the block ends.

    verl's generators run collectives, so a rank must finish its own even if it sends nothing, or is refused.
    """
    pairs = iter(weights)
    try:
        # Closing a generator that delegates with `yield from` would close verl's too.
        yield (pair for pair in pairs)
    finally:
        collections.deque(pairs, maxlen=0)
