"""Turns the keys of a trainer's `state_dict()` into checkpoint names, with no model at hand."""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Mapping

import torch

from omnictl.errors import Error, Reason, listing

#: The attributes under which torch.compile, activation checkpointing and FSDP keep the module that they wrap.
TORCH_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
PEFT_PREFIX = "base_model.model."
#: How the names end of tensors that old checkpoints hold, and that engines compute.
DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")

_TORCH_WRAPPER = re.compile(rf"(?<![^.])(?:{'|'.join(TORCH_WRAPPERS)})\.")
_PEFT_WRAPPER = re.compile(r"(?<![^.])(?:token_adapter\.base_layer|base_layer|original_module)\.")
_ADAPTER_KEY = re.compile(
    r"(?:^|\.)(?:lora_(?:A|B|up|down)\.|lora_embedding_[AB]|lora_magnitude_vector|lora\.(?:up|down)\."
    r"|modules_to_save\.|token_adapter\.trainable_tokens_)"
)
_PACKED = re.compile(r"((?:.*\.)?)experts\.(gate_up_proj|down_proj)(?:\.weight)?")
_EXPERT_NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def strip_torch_wrappers(name: str) -> str:
    return _TORCH_WRAPPER.sub("", name)


@functools.lru_cache(maxsize=1 << 17)
def strip_wrappers(name: str) -> str:
    """The name without what compile, DDP, FSDP, activation checkpointing and PEFT add to it."""
    return _strip(name, ddp=True)


def is_adapter_key(name: str) -> bool:
    return _ADAPTER_KEY.search(name) is not None


def checkpoint_names(tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """A `state_dict()` without its wrappers' names and its adapters. It is `tensors` itself if it has neither."""
    names = renames(tuple(tensors))
    return tensors if names is None else {new: tensors[old] for old, new in names.items()}


@functools.lru_cache(maxsize=8)
def renames(names: tuple[str, ...]) -> dict[str, str] | None:
    """The checkpoint name of each of `names` that is to be sent, or None if all are sent as they are."""
    if odd := [repr(name) for name in names if not isinstance(name, str)]:
        raise Error(Reason.INVALID_ARGUMENT, f"tensor names must be strings, not {listing(odd)}")
    # A model may have a child of its own called "module"; DDP's is in front of every name.
    ddp = all(strip_torch_wrappers(name).startswith("module.") for name in names)
    sources: dict[str, str] = {}
    adapted = {}
    for name in names:
        new = _strip(name, ddp)
        if match := _ADAPTER_KEY.search(new):
            adapted[new[: match.start()]] = name
        elif sources.setdefault(new, name) != name:
            raise Error(Reason.DUPLICATE_TENSOR, f"{sources[new]} and {name} are both {new}; send one of them")
    owners = {new.rpartition(".")[0] for new in sources} if adapted else set()
    if alone := [name for module, name in adapted.items() if module not in owners]:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"these are an adapter's tensors, not the model's: {listing(alone, 3)}; "
            "send an adapter with add_lora, or pass the PEFT model itself with merge=True",
        )
    changed = adapted or any(new != old for new, old in sources.items())
    return {old: new for new, old in sources.items()} if changed else None


@functools.lru_cache(maxsize=8)
def packed_among(names: tuple[str, ...]) -> frozenset[str]:
    """The names that `unpack_experts` may have parts for."""
    return frozenset(filter(_PACKED.fullmatch, names))


def unpack_experts(name: str, tensor: torch.Tensor, known: Container[str]) -> list[tuple[str, torch.Tensor]] | None:
    """Views of each expert in one of transformers' packed tensors, under the names that `known` has for them.

    None if `tensor` is not such a tensor, if `known` has the packed name itself, or if it has no name for the parts.
    """
    if name in known or not (match := _PACKED.fullmatch(name)) or tensor.ndim != 3:
        return None
    parent, fused = match[1], match[2] == "gate_up_proj"
    if fused and tensor.shape[1] % 2:
        return None
    for block in (parent, re.sub(r"(?<![^.])mlp\.$", "block_sparse_moe.", parent)):
        for gate, up, down in _EXPERT_NAMINGS:
            parts = (gate, up) if fused else (down,)
            if f"{block}experts.0.{parts[0]}.weight" in known:
                stacks = [stack.unbind(0) for stack in tensor.detach().chunk(len(parts), dim=1)]
                return [
                    (f"{block}experts.{expert}.{part}.weight", views[expert])
                    for expert in range(len(tensor))
                    for part, views in zip(parts, stacks, strict=True)
                ]
    return None


def _strip(name: str, ddp: bool) -> str:
    name = strip_torch_wrappers(name)
    while ddp and name.startswith("module."):
        name = name.removeprefix("module.")
    return _PEFT_WRAPPER.sub("", name.removeprefix(PEFT_PREFIX))
