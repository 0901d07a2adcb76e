"""Diffusion adapters as kohya's scripts and ComfyUI save them. diffusers converts their names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import torch

from omnictl.errors import Error, Reason, listing

_KOHYA, _COMFY = "lora_unet_", "diffusion_model."
_KEY = re.compile(r"(.+)\.(?:(?P<a>lora_A|lora_down)\.weight|(?P<b>lora_B|lora_up)\.weight|alpha)")
#: The loader in diffusers for each family, with the start of a module's name that tells it.
_FAMILIES = {
    "FluxLoraLoaderMixin": re.compile(r"(?:double|single)_blocks[._]"),
    "WanLoraLoaderMixin": re.compile(r"blocks[._]\d+[._](?:self_attn|cross_attn|ffn)[._]"),
    "QwenImageLoraLoaderMixin": re.compile(r"transformer_blocks[._]"),
}
_FLAT_WAN = re.compile(rf"{_KOHYA}blocks_(\d+)_(self_attn|cross_attn|ffn)_(.+)")
_WAY_OUT = "load the file with diffusers' load_lora_weights, then send the pipeline's transformer or unet"


def as_diffusers(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """Returns the pairs under diffusers' names with a scale of 1, or None unless diffusers converts their family."""
    inner = [key.removeprefix(_KOHYA).removeprefix(_COMFY) for key in tensors if key.startswith((_KOHYA, _COMFY))]
    family = next((name for name, start in _FAMILIES.items() if any(map(start.match, inner))), None)
    if family is None:
        return None
    if others := [key for key in tensors if not (key.startswith((_KOHYA, _COMFY)) and _KEY.fullmatch(key))]:
        raise _bad(f"{listing(others, 3)} are not LoRA pairs of the transformer; leave them out with `ignore`")
    pairs = _pairs(tensors)
    given: dict[str, torch.Tensor] = {}
    for module, (a, b) in pairs.items():
        if family == "FluxLoraLoaderMixin" and module.startswith(_COMFY):  # Flux's converter needs kohya's names
            module = _KOHYA + module.removeprefix(_COMFY).replace(".", "_")
        elif match := _FLAT_WAN.fullmatch(module):  # Wan's converter for kohya's names needs every module of a block
            module = f"{_COMFY}blocks.{'.'.join(match.groups())}"
        alpha = torch.tensor(float(len(a)))
        given |= {f"{module}.lora_down.weight": a, f"{module}.lora_up.weight": b, f"{module}.alpha": alpha}
    try:
        import diffusers.loaders

        converted = getattr(diffusers.loaders, family).lora_state_dict(given)
    except Exception as error:  # diffusers is optional, and its converters raise whatever they meet
        raise _bad(f"diffusers cannot convert this adapter ({error!r:.200}); {_WAY_OUT}") from error
    # diffusers' converters pass over the modules that they do not know.
    if not math.isclose(_size(_pairs(converted)), _size(pairs), rel_tol=1e-9):
        raise _bad("diffusers' converter leaves some of this adapter's modules out; remove those with `ignore`")
    return dict(converted)


def _pairs(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Returns each module's two matrices in fp32, with its alpha folded in."""
    modules: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if match := _KEY.fullmatch(key):
            part = match.lastgroup or "alpha"
            modules.setdefault(match[1], {})[part] = tensor.float()
    pairs = {}
    for module, parts in modules.items():
        a, b, alpha = parts.get("a"), parts.get("b"), parts.get("alpha")
        if a is None or b is None or not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] > 0):
            raise _bad(f"{module} is not a pair of matrices of one rank")
        if not all(part.isfinite().all() for part in parts.values()) or (alpha is not None and alpha.numel() != 1):
            raise _bad(f"{module} holds NaN or infinity, or its alpha is not one number")
        pairs[module] = a, b if alpha is None else b * (float(alpha) / len(a))
    return pairs


def _size(pairs: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> float:
    """Returns the sum of the squares of all changes, which stays the same when a fused module is split."""
    doubles = ((a.double(), b.double()) for a, b in pairs.values())
    return sum(float(((a @ a.T) * (b.T @ b)).sum()) for a, b in doubles)


def _bad(message: str) -> Error:
    return Error(Reason.BAD_ADAPTER, message)
