"""Receives an adapter, and hands each model its modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from omnictl import manifest as manifests
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.lora import fold
from omnictl.shim.model import LoraPair, Model
from omnictl.sources.adapter import read_adapter
from omnictl.tensors.inspect import digests_of
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.v1.weight_service_pb2 import Update
from omnictl.worker.offer import Assembly
from omnictl.worker.supply import Supply


class Adapter:
    """An adapter in the worker's own memory, with its scales folded in."""

    def __init__(self, update: Update, config: str, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> None:
        prefix = manifests.prefix(update.component)
        self.pairs = {prefix + module: pair for module, pair in fold(config, tensors, dtype).items()}
        self.tensors, self.bytes = len(tensors), sum(tensor.nbytes for tensor in tensors.values())
        self.digest = 0
        if update.path:
            digests = zip(tensors, digests_of(list(tensors.values())).tolist(), strict=True)
            self.digest = manifests.summary([(config, 0), *digests])
            if update.digest not in (0, self.digest):
                raise manifests.changed_files(update.path)

    @classmethod
    def read(cls, update: Update, roots: Sequence[str], dtype: torch.dtype) -> Adapter:
        lora = update.lora
        config, tensors = read_adapter(
            update.path,
            config=lora.peft_config or None,
            adapter=lora.adapter or None,
            component=update.component,
            on_engine=True,
            roots=roots,
        )
        return cls(update, config, tensors, dtype)

    @classmethod
    def receive(cls, update: Update, supply: Supply, dtype: torch.dtype, deadline: Deadline) -> Adapter:
        specs: list[TensorSpec] = []
        assembly, whole = Assembly(), {}
        while bucket := supply.next(deadline):
            specs += bucket.tensors
            manifests.check(specs)
            for shard in bucket.offer.shards(specs):
                tensor = assembly.add(shard, bucket.offer, tuple(specs[shard.tensor].shape))
                if tensor is not None:
                    whole[shard.tensor] = tensor.to("cpu", copy=True)
            bucket.release()
        tensors = [whole[index] for index in sorted(whole)]
        if len(tensors) != len(specs) or digests_of(tensors).astype("<u8").tobytes() != supply.expected(deadline):
            raise Error(Reason.TRANSFER_FAILED, "the adapter arrived with other values than were sent; add it again")
        named = {spec.name: it for spec, it in zip(specs, tensors, strict=True)}
        return cls(update, update.lora.peft_config, named, dtype)

    def load(self, adapter_id: int, models: Sequence[tuple[str, Model]]) -> list[str]:
        """Returns the modules that lie in no component of this rank. A component's drafts take no adapters."""
        targets = {manifests.prefix(component): model for component, model in reversed(models)}
        shares: dict[str, dict[str, LoraPair]] = {}
        unbound = []
        for module, pair in self.pairs.items():
            prefix = max((it for it in targets if module.startswith(it)), key=len, default=None)
            if prefix is None:
                unbound.append(module)
            else:
                shares.setdefault(prefix, {})[module.removeprefix(prefix)] = pair
        for prefix, pairs in shares.items():
            targets[prefix].add_adapter(adapter_id, pairs)
        return unbound
