"""Turns the keys of a trainer's `state_dict()` into checkpoint names, with no model at hand."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from omnictl.errors import Error, Reason, listing
from omnictl.sources.spelling import VARIABLE

#: Names with wildcards, as `fnmatch` reads them.
Patterns = tuple[str, ...]

#: The attributes under which torch.compile, activation checkpointing and FSDP keep the module that they wrap.
TORCH_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
PEFT_PREFIX = "base_model.model."
#: The endings of the names of tensors that old checkpoints hold, and that engines compute.
DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
#: The copies that diffusers' `fuse_qkv_projections()` adds beside the layers that it makes them from.
FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}

_TORCH_WRAPPER = re.compile(rf"(?<![^.])(?:{'|'.join(TORCH_WRAPPERS)})\.")
_PEFT_WRAPPER = re.compile(r"(?<![^.])(?:token_adapter\.base_layer|base_layer|original_module)\.")
_ADAPTER_KEY = re.compile(
    r"(?:^|\.)(?:lora_(?:A|B|up|down)\.|lora_embedding_[AB]|lora_magnitude_vector|lora\.(?:up|down)\."
    r"|modules_to_save\.|token_adapter\.trainable_tokens_)"
)
_FUSED = re.compile(rf"((?:.*\.)?)({'|'.join(FUSED)})\.(weight|bias)")


def strip_torch_wrappers(name: str) -> str:
    return _TORCH_WRAPPER.sub("", name)


def strip_wrappers(name: str, ddp: bool = True) -> str:
    """Returns the name without what compile, DDP, FSDP, activation checkpointing and PEFT add to it."""
    name = strip_torch_wrappers(name)
    while ddp and name.startswith("module."):
        name = name.removeprefix("module.")
    return _PEFT_WRAPPER.sub("", name.removeprefix(PEFT_PREFIX))


def patterns_of(ignore: Any) -> Patterns:
    patterns = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(Reason.INVALID_ARGUMENT, f'ignore takes patterns of names, such as ["v_head.*"], not {ignore!r}')
    return patterns


def is_ignored(ignore: Patterns, *names: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in ignore for name in names)


class Treatment(NamedTuple):
    """How one of a source's tensors is treated."""

    #: The tensor's checkpoint name, or None if it is ignored or an adapter's.
    name: str | None
    #: Whether the tensor shows if an adapter is trained: it is an adapter's, or the original of a trained copy.
    audited: bool = False


def treatment_of(name: str, ignore: Patterns, ddp: bool = True) -> Treatment:
    new = strip_wrappers(name, ddp)
    if is_ignored(ignore, name, new):
        return Treatment(None)
    if _ADAPTER_KEY.search(new):
        return Treatment(None, audited=True)
    return Treatment(new, ".original_module." in f".{name}")


class Names(NamedTuple):
    """How all of a mapping's or a checkpoint's tensors are treated."""

    #: The checkpoint name of each tensor that is sent, or None if all are sent as they are.
    sent: dict[str, str] | None
    audited: list[str]
    #: Whether the engine may spell the names otherwise.
    variable: bool
    #: The fused copies by checkpoint name, as `fused_among` gives them.
    fused: dict[str, list[str]]


@functools.lru_cache(maxsize=8)
def names_of(names: tuple[str, ...], ignore: Patterns = ()) -> Names:
    if odd := [repr(name) for name in names if not isinstance(name, str)]:
        raise Error(Reason.INVALID_ARGUMENT, f"tensor names must be strings, not {listing(odd)}")
    # A model may have a child of its own called "module"; DDP's is in front of every name.
    ddp = all(strip_torch_wrappers(name).startswith("module.") for name in names)
    treatments = {name: treatment_of(name, ignore, ddp) for name in names}
    sources: dict[str, str] = {}
    for name, treatment in treatments.items():
        if treatment.name is not None and sources.setdefault(treatment.name, name) != name:
            raise Error(
                Reason.DUPLICATE_TENSOR,
                f"{sources[treatment.name]} and {name} are both {treatment.name}; send one of them",
            )
    audited = [name for name, treatment in treatments.items() if treatment.audited]
    if audited and not sources:
        raise Error(
            Reason.INVALID_ARGUMENT,
            f"these are an adapter's tensors, not the model's: {listing(audited, 3)}; "
            "send an adapter with add_lora, or pass the PEFT model itself with merge=True",
        )
    same = all(treatment.name == name for name, treatment in treatments.items())
    sent = None if same else {old: new for new, old in sources.items()}
    return Names(sent, audited, any(map(VARIABLE.search, sources)), fused_among(sources))


def fused_among(names: Collection[str]) -> dict[str, list[str]]:
    """Returns the tensors that may be fused copies, each with those that it would be made from."""
    found = {}
    for name in names:
        if match := _FUSED.fullmatch(name):
            parts = [f"{match[1]}{part}.{match[3]}" for part in FUSED[match[2]]]
            if all(part in names for part in parts):
                found[name] = parts
    return found
