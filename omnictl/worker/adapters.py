"""Receives an adapter into one piece of memory, and hands each model its modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from omnictl import manifest as manifests
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1.peer_pb2 import ListOfferResponse
from omnictl.internal.v1.worker_pb2 import Described
from omnictl.lora import Folding, Form
from omnictl.plan.plan import Plan
from omnictl.shim.model import LoraPair
from omnictl.shim.packed import PackedAdapter
from omnictl.sources.adapter import read_adapter
from omnictl.sources.spelling import Spelling
from omnictl.tensors.copy import Copier, Memory, Move, Region, Sums
from omnictl.tensors.dtypes import from_wire, to_wire
from omnictl.tensors.inspect import digests_of
from omnictl.v1.types_pb2 import TensorSpec
from omnictl.v1.weight_service_pb2 import EVIDENCE_LAST_COMMIT, Update
from omnictl.worker.offer import MappedOffer, Shard
from omnictl.worker.source import BucketSource
from omnictl.worker.spelling import spelling_in

_CPU = torch.device("cpu")


class Received(NamedTuple):
    """An adapter as it arrived. Engines keep adapters in forms of their own, which cannot be read back."""

    config: str
    forms: Mapping[str, Form]
    digests: Sequence[int]

    @property
    def digest(self) -> int:
        return manifests.summary([(self.config, 0), *zip(self.forms, self.digests, strict=True)])

    def describe(self) -> Described:
        described = Described(peft_config=self.config)
        for (name, form), digest in zip(self.forms.items(), self.digests, strict=True):
            spec = TensorSpec(name=name, dtype=to_wire(form.dtype), shape=form.shape)
            described.weights.add(spec=spec, digest=digest, evidence=EVIDENCE_LAST_COMMIT, written=True)
        return described


class LoadedAdapter(NamedTuple):
    """What a worker keeps of an adapter that its engine has loaded."""

    received: Received
    #: Gives the adapter's flat tensor in host memory, for a replica that is behind.
    on_host: Callable[[], torch.Tensor]


class Adapter(NamedTuple):
    """An adapter in the worker's own memory, with its scales folded in."""

    packed: PackedAdapter
    #: What the adapter's component puts before each module's name.
    prefix: str
    modules: Sequence[str]
    #: The weights of the base model that were saved with the adapter.
    bases: Mapping[str, torch.Tensor]
    tensors: int
    bytes: int
    digest: int
    received: Received

    def load(self, adapter_id: int, plan: Plan) -> list[str]:
        """Hands the adapter to the rank's models, but not to their drafts.

        Returns the modules that lie in no component of this rank.
        """
        if self.bases:
            _require_same_bases(plan, {self.prefix + name: tensor for name, tensor in self.bases.items()})
        targets = {model.prefix: model.model for model in reversed(plan.models)}
        named = tuple(targets.keys() - {""})
        names_a_component = bool(named) and any(name.startswith(named) for name in self.modules)
        if "" in targets and not self.prefix and not names_a_component:
            targets[""].add_packed_adapter(adapter_id, self.packed)
            return []
        by_prefix: dict[str, dict[str, LoraPair]] = {}
        unbound = []
        for name, pair in self.packed.unpack(self.packed.on_host()).items():
            module = self.prefix + name
            prefix = max(filter(module.startswith, targets), key=len, default=None)
            if prefix is None:
                unbound.append(module)
            else:
                by_prefix.setdefault(prefix, {})[module.removeprefix(prefix)] = pair
        for prefix, pairs in by_prefix.items():
            targets[prefix].add_adapter(adapter_id, pairs)
        return unbound


class Adapters:
    """Makes an `Adapter` from each kind of source. It runs on a server thread, while the engine generates."""

    def __init__(self) -> None:
        # An adapter is replaced at every training step, and its names and shapes stay.
        self._folding = functools.lru_cache(4)(_folding)
        self._side_stream: torch.Stream | None = None

    def read(self, update: Update, roots: Sequence[str], plan: Plan) -> Adapter:
        """Reads an adapter from the engine's disk."""
        config, tensors = read_adapter(
            update.path,
            config=update.lora.peft_config or None,
            adapter=update.lora.adapter or None,
            component=update.component,
            on_engine=True,
            roots=roots,
        )
        return self._fold(update, config, tensors, plan)

    def take(self, update: Update, offered: Mapping[str, torch.Tensor], plan: Plan) -> Adapter:
        """Takes the tensors that a generated client has offered, whose keys are as in a saved adapter."""
        config, tensors = read_adapter(
            offered,
            config=update.lora.peft_config or None,
            adapter=update.lora.adapter or None,
            component=update.component,
        )
        return self._fold(update, config, tensors, plan)

    def adopt(self, update: Update, offered: ListOfferResponse, folded: torch.Tensor, plan: Plan) -> Adapter:
        """Takes an adapter that a peer has folded already. Only the dtype decides how an adapter is folded."""
        if folded.dtype != _dtype(plan):
            raise Error(
                Reason.DTYPE_MISMATCH, f"the peer holds it in {folded.dtype}, and this engine in {_dtype(plan)}"
            )
        specs = tuple(spec.SerializeToString() for spec in offered.adapter_tensors)
        folding = self._folding(offered.peft_config, specs, folded.dtype, spelling_in(plan, update.component))
        received = Received(offered.peft_config, folding.forms, list(offered.adapter_digests))
        if update.digest not in (0, received.digest):
            raise Error(Reason.DIGEST_MISMATCH, "the peer holds another adapter under that update's id")
        return self._adapter(update, folding, folded, {}, received)

    def _fold(self, update: Update, config: str, tensors: Mapping[str, torch.Tensor], plan: Plan) -> Adapter:
        forms = {name: Form(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        folding = Folding(config, forms, _dtype(plan), spelling_in(plan, update.component))
        received = Received(config, forms, digests_of(list(tensors.values())).tolist())
        if update.digest not in (0, received.digest):
            raise manifests.changed_files(update.path)
        return self._finish(update, folding, folding.gather(tensors), received)

    def receive(self, update: Update, source: BucketSource, plan: Plan, deadline: Deadline) -> Adapter:
        """Receives an adapter from a trainer's buckets."""
        # Where each tensor goes is known only with the last name. Until then a bucket stays, unless a sender needs it.
        stay = sum(bucket.last for bucket in source.first(deadline)) >= (update.transfer.senders or 1)
        specs: list[TensorSpec] = []
        buckets, kept = [], []
        while bucket := source.next(deadline):
            if not (specs and update.transfer.senders > 1):  # each of several senders names all the tensors
                specs += bucket.tensors
            if stay:
                buckets.append(bucket)
            else:
                kept += [(shard, bucket.offer.view(shard).to(_CPU, copy=True)) for shard in bucket.offer.shards(specs)]
                bucket.release()

        config = update.lora.peft_config
        spelling = spelling_in(plan, update.component)
        folding = self._folding(config, tuple(spec.SerializeToString() for spec in specs), _dtype(plan), spelling)
        on_device = stay and all(set(bucket.offer.memory.devices) <= {plan.device} for bucket in buckets)
        buffers = folding.allocate(plan.live.room_for(folding.nbytes) if on_device else _CPU)
        targets = Memory(buffers)
        sums = Sums(len(specs), flags=False)
        for bucket in buckets:
            _copier(bucket.offer, specs, folding, targets).run(bucket.offer.memory, targets, sums)
        if kept:
            sources = Memory([copy for _, copy in kept])
            shards = [
                shard._replace(region=Region(base, 0, copy.stride(), copy.dtype))
                for base, (shard, copy) in enumerate(kept)
            ]
            Copier(_moves(shards, folding), sources, targets).run(sources, targets, sums)
        digests: np.ndarray = sums.read()[0]
        for bucket in buckets:
            bucket.release()
        if digests.astype("<u8").tobytes() != source.expected(deadline):
            raise Error(Reason.TRANSFER_FAILED, "the adapter arrived with other values than were sent; add it again")
        return self._finish(update, folding, buffers, Received(config, folding.forms, digests.tolist()))

    def _finish(self, update: Update, folding: Folding, buffers: Sequence[torch.Tensor], received: Received) -> Adapter:
        return self._adapter(update, folding, folding.scale(buffers), folding.bases(buffers), received)

    def _adapter(
        self,
        update: Update,
        folding: Folding,
        memory: torch.Tensor,
        bases: Mapping[str, torch.Tensor],
        received: Received,
    ) -> Adapter:
        packed = PackedAdapter(memory, self._send_to_host(memory), folding.pairs)
        prefix = manifests.prefix(update.component)
        return Adapter(
            packed, prefix, folding.modules, bases, len(folding.forms), folding.sent_bytes, received.digest, received
        )

    def _send_to_host(self, memory: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Starts a copy beside the engine's work. The result waits for it, and does not keep the device's memory."""
        if memory.is_cpu:
            return lambda: memory
        device = torch.get_device_module(memory.device)
        stream = self._side_stream = self._side_stream or device.Stream(memory.device)
        host = torch.empty(memory.shape, dtype=memory.dtype, device="cpu", pin_memory=True)
        stream.wait_stream(device.current_stream(memory.device))
        with device.stream(stream):
            host.copy_(memory, non_blocking=True)
        memory.record_stream(stream)
        return functools.partial(_when_copied, stream.record_event(), host)


def _when_copied(copied: torch.Event, host: torch.Tensor) -> torch.Tensor:
    copied.synchronize()
    return host


def _dtype(plan: Plan) -> torch.dtype:
    dtypes = {model.model.adapter_dtype for model in plan.models}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _folding(config: str, serialized: Sequence[bytes], dtype: torch.dtype, spelling: Spelling) -> Folding:
    specs = list(map(TensorSpec.FromString, serialized))
    manifests.check(specs)
    forms = {spec.name: Form(tuple(spec.shape), from_wire(spec.dtype, spec.name)) for spec in specs}
    return Folding(config, forms, dtype, spelling)


def _copier(offer: MappedOffer, specs: Sequence[TensorSpec], folding: Folding, targets: Memory) -> Copier:
    """The copier from an offer into the adapter's buffers. It is kept with the offer, which a sender repeats."""
    key = folding, targets.devices
    if not isinstance(offer.program, tuple) or offer.program[0] != key:
        offer.program = key, Copier(_moves(offer.shards(specs), folding), offer.memory, targets)
    return offer.program[1]


def _moves(shards: Sequence[Shard], folding: Folding) -> list[Move]:
    moves, forms = [], list(folding.forms.items())
    for shard in shards:
        name, (shape, _) = forms[shard.tensor]
        place = folding.places[name]
        skipped = sum(start * stride for start, stride in zip(shard.box.origin, place.strides, strict=True))
        target = place._replace(offset=place.offset + skipped * place.dtype.itemsize)
        moves.append(Move(shard.tensor, shape, *shard.box, shard.region, target, shard.region.dtype))
    return moves


def _require_same_bases(plan: Plan, bases: Mapping[str, torch.Tensor]) -> None:
    """Raises if the base weights that were saved with an adapter differ from the engine's.

    PEFT saves an adapted embedding or head whole. If training has changed it, the pairs alone are another model.
    """
    changed = []
    plan.live.follow()
    for name, saved in bases.items():
        models = [model for model in plan.models if name.startswith(model.prefix)]
        if not models:
            continue
        model = max(models, key=lambda model: len(model.prefix))
        own = name.removeprefix(model.prefix)
        route = model.by_name.get(model.aliases.get(own, own))
        if route is None or not route.readable:
            continue
        for box, span, strides in route.copies:
            live = plan.live.view(span, box.extent, strides).cpu()
            # Either side may have been rounded to the other's dtype.
            if saved.shape != route.shape or not torch.equal(
                live.to(saved.dtype).to(live.dtype), saved[box.slices()].to(live.dtype)
            ):
                changed.append(name)
                break
    if changed:
        raise Error(
            Reason.BAD_ADAPTER,
            f"the adapter was saved with other values of {listing(changed)} than the engine holds; send those with "
            "update_weights first, or leave them out with ignore=['*.base_layer.*']",
        )
