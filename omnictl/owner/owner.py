"""What an owner keeps from one update to the next, and which transfer each kind of source gets."""

from __future__ import annotations

import contextlib

import torch

from omnictl import manifest as manifests
from omnictl.credentials import Tls
from omnictl.owner.base import Transfer
from omnictl.owner.delta import DeltaBase, DeltaTransfer
from omnictl.owner.layout import Layout
from omnictl.owner.offer import MappingTransfer
from omnictl.owner.pieces import OwnShards
from omnictl.owner.ring import Ring
from omnictl.owner.staging import Staging
from omnictl.owner.stream import Series, StreamTransfer
from omnictl.recent import Recent
from omnictl.shutdown import close_at_exit
from omnictl.sources.source import TensorMap, TensorStream
from omnictl.tensors.inspect import digests_of
from omnictl.v1.weight_service_pb2 import Update

#: How many layouts of mappings, and how many series of streams, an owner remembers.
_REMEMBERED = 4


class Owner:
    """The sending side of one connection in one process."""

    def __init__(self, token: str | None, tls: Tls | None) -> None:
        self.staging = Staging(token, tls)
        self._layouts: Recent[int, Layout] = Recent(_REMEMBERED)
        self._series: Recent[tuple, Series] = Recent(_REMEMBERED)
        self._bases: dict[bytes, DeltaBase] = {}
        close_at_exit(self, Owner.close)

    def transfer(
        self,
        source: TensorMap | TensorStream | OwnShards,
        update: Update,
        *,
        delta: bool,
        side_by_side: bool,
        resident: bool,
    ) -> Transfer:
        """Makes the transfer for a source.

        `side_by_side` says that other ranks send the same stream to other workers. `resident` says that the tensors
        stay allocated.
        """
        is_adapter = update.HasField("lora")
        # Every rank gets all of an adapter, and an engine's options may send whole tensors through its loader.
        self.staging.prefix = None if is_adapter or update.engine_options else manifests.prefix(update.component)
        if not (delta or is_adapter):
            self._bases.clear()
        if isinstance(source, TensorStream):
            ring = Ring.of((self.staging.max_bytes or 0) // 2, 2) if side_by_side else None
            return StreamTransfer(source.tensors, source.again, update, self._series, self.staging, ring)
        tensors = source.tensors if isinstance(source, TensorMap) else source
        arguments = tensors, update.component, self._layouts, self.staging, resident and not is_adapter
        return DeltaTransfer(self._bases, update, *arguments) if delta else MappingTransfer(*arguments)

    def load_kernel(self) -> None:
        """Loads the copy kernel for the calling thread's GPU, unless the trainer does not use that GPU or has filled
        it.
        """
        if torch.cuda.memory_allocated():
            with contextlib.suppress(torch.OutOfMemoryError):
                digests_of([torch.zeros(16, 16, dtype=torch.bfloat16, device="cuda")])

    def close(self) -> None:
        self.staging.close()
        self._layouts = Recent(_REMEMBERED)
        self._series = Recent(_REMEMBERED)
        self._bases = {}
