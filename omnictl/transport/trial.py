"""Tries a transport with random bytes, which each worker reads and digests as it would an update's."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error
from omnictl.internal.v1 import link_pb2 as pb
from omnictl.tensors.inspect import digests_of
from omnictl.transport.base import Buffer, Offer, Packed, Transport
from omnictl.transport.link import Link, LocalLink

#: How long a transport may take to show that it works.
PROOF_SECONDS = 20.0

_PROOF_BYTES = 1 << 20
#: A transport's speed is taken from the first of these sizes that takes long enough to time.
_TIMED_BYTES, _LONG_ENOUGH = (1 << 20, 8 << 20, 64 << 20), 0.05
#: A send that has timed out takes a moment to say so.
_SETTLING_SECONDS = 2.0


class _Sample(NamedTuple):
    data: torch.Tensor
    digest: int


def prove(transport: Transport, deadline: Deadline) -> dict[Link, Error]:
    """Sends a sample to each of the transport's workers. Returns the errors of those that did not get it intact."""
    deadline, failures = Deadline(deadline.left(PROOF_SECONDS)), {}
    try:
        buffer = transport.allocate(_PROOF_BYTES, lazily=False)
        for link in transport.links:
            link.begin("")
        for _ in range(2):  # the second time shows that a worker has the buffer itself, and not a copy
            failures = _send(transport, buffer, _sample(_PROOF_BYTES, transport.device), deadline)
        transport.hide(buffer)
    except Exception as exception:
        return dict.fromkeys(transport.links, as_error(exception, Reason.TRANSFER_FAILED))
    return failures


def speeds(transport: Transport, deadline: Deadline) -> Iterator[tuple[Link, float | Error]]:
    """The bytes a second from this process to each worker alone, for as many workers as `deadline` allows."""
    links = transport.links
    room = max(_PROOF_BYTES, transport.budget(0, transport.device))
    samples = [_sample(size, transport.device) for size in _TIMED_BYTES if size <= room]
    buffer = transport.allocate(len(samples[-1].data), lazily=False)
    try:
        for link in links:
            if not link.failure and deadline.left():
                transport.links = [link]
                yield link, _speed(transport, buffer, samples)
                transport.hide(buffer)
    finally:
        transport.links = links


def _speed(transport: Transport, buffer: Buffer, samples: list[_Sample]) -> float | Error:
    deadline, seconds = Deadline(PROOF_SECONDS), 0.0
    for sample in samples:
        for _ in range(2):  # the first time connects and allocates
            start = time.perf_counter()
            for error in _send(transport, buffer, sample, deadline).values():
                return error
            seconds = time.perf_counter() - start
        if seconds >= _LONG_ENOUGH:
            break
    return len(sample.data) / seconds


def _sample(size: int, device: torch.device) -> _Sample:
    generator = torch.Generator()  # the trainer's own is left alone
    generator.seed()
    data = torch.randint(1 << 62, (size // 8,), generator=generator, device="cpu").view(torch.uint8).to(device)
    return _Sample(data, int(digests_of([data])[0]))


def _send(transport: Transport, buffer: Buffer, sample: _Sample, deadline: Deadline) -> dict[Link, Error]:
    for link in transport.links:
        if isinstance(link, LocalLink):
            link.show(buffer)
    transport.carry(Packed(sample.data, Offer(pb.Offer())), buffer, deadline)
    transport.settle(deadline.left() + _SETTLING_SECONDS)
    probe = pb.Probe(size=len(sample.data), digest=sample.digest, buffer=transport.probed)
    return {link: error for link in transport.links if (error := link.failure or link.ask(probe, deadline))}
