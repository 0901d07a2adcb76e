"""Memory that a sender shows to workers."""

from __future__ import annotations

import itertools

import torch

from omnictl.internal.v1 import link_pb2 as pb

_ids = itertools.count(1)


def new_id() -> int:
    """For buffers and layouts."""
    return next(_ids)


class Buffer:
    def __init__(self, size: int, *, descriptor: int | None = None, cuda: pb.CudaMemory | None = None) -> None:
        self.id, self.size, self.descriptor = new_id(), size, descriptor
        self.message = pb.Buffer(id=self.id, size=size, cuda=cuda)
        if descriptor is not None:
            self.message.descriptor = True


class Arena(Buffer):
    """A buffer that the sender owns and packs tensors into. It is freed when nothing refers to it."""

    #: Its bytes.
    tensor: torch.Tensor

    def reserve(self, start: int, end: int) -> None:
        """Makes sure that these bytes can be written. Raises OUT_OF_MEMORY."""
