"""Compares an adapter with what the engines were given under a name."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from omnictl.client.results import Verdict
from omnictl.errors import Error, Reason
from omnictl.sources.lora_config import Scales, as_config
from omnictl.tensors.dtypes import fits, from_wire
from omnictl.tensors.inspect import digests_of
from omnictl.v1 import weight_service_pb2 as pb


def verify_adapter(
    name: str, config: str, tensors: Mapping[str, torch.Tensor], held: Mapping[str, pb.DescribeWeightsResponse]
) -> Verdict:
    """Compares an adapter with each replica's description in `held`.

    All ranks of a sharded source must call this, since it is gathered.
    """
    if not any(theirs.weights for theirs in held.values()):
        raise Error(Reason.UNKNOWN_ADAPTER, f"no replica has an adapter named {name!r}; `omnictl lora list` shows them")
    whole = {key: getattr(tensor, "full_tensor", tensor.detach)() for key, tensor in tensors.items()}
    distinct = {
        (theirs.peft_config, *(info.SerializeToString() for info in theirs.weights)): theirs for theirs in held.values()
    }
    mismatched = {key for theirs in distinct.values() for key in _mismatched(config, whole, theirs)}
    return Verdict(sorted(mismatched), unwritten=[], unverified=sorted(whole.keys() - mismatched), ok=not mismatched)


def _mismatched(config: str, tensors: Mapping[str, torch.Tensor], theirs: pb.DescribeWeightsResponse) -> set[str]:
    """Returns the keys that differ. A pair that only the engine has counts too, and so does another scale."""
    infos = {info.spec.name: info for info in theirs.weights}
    dtypes = {key: from_wire(info.spec.dtype, key) for key, info in infos.items()}
    alike = [
        key
        for key, tensor in tensors.items()
        if key in infos and tensor.shape == tuple(infos[key].spec.shape) and fits(tensor.dtype, dtypes[key])
    ]
    if not alike:
        return tensors.keys() | infos.keys()
    digests = digests_of([tensors[key] for key in alike], [dtypes[key] for key in alike]).tolist()
    our_scales, their_scales = Scales(as_config(config)), Scales(as_config(theirs.peft_config))
    same = set()
    for key, digest in zip(alike, digests, strict=True):
        module = key.rpartition(".lora_")[0]
        scaled_alike = math.isclose(our_scales.of(module).factor, their_scales.of(module).factor, rel_tol=1e-6)
        if scaled_alike and digest == infos[key].digest and infos[key].evidence != pb.EVIDENCE_CORRUPT:
            same.add(key)
    return (tensors.keys() | infos.keys()) - same
