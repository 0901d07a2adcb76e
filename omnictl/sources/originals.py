"""Notices a change in the tensors that a source's copies were made from, which the copies cannot show."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch

from omnictl.owner.base import changed, check_tensor
from omnictl.sources.layout import local_part
from omnictl.tensors.inspect import digests_of


class Originals:
    """The digests of some tensors.

    Make it before the copies, and `check` it once the rest of the source has been read.
    """

    def __init__(self, tensors: Collection[tuple[str, torch.Tensor]]) -> None:
        self._names = [name for name, _ in tensors]
        self._parts = [local_part(tensor) for _, tensor in tensors]
        for name, part in zip(self._names, self._parts, strict=True):
            check_tensor(name, part)
        self._digests = digests_of(self._parts)

    def check(self) -> None:
        if differing := np.flatnonzero(digests_of(self._parts) != self._digests).tolist():
            raise changed([self._names[index] for index in differing])
