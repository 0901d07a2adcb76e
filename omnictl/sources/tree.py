"""A trainer's module tree, seen through its wrappers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from omnictl.sources.names import TORCH_WRAPPERS


class Node(NamedTuple):
    """One module of the model as it was before anything wrapped it."""

    #: "" for the root, else the path and a dot.
    prefix: str
    module: nn.Module
    #: The wrappers around the module, outermost first.
    wrappers: tuple[nn.Module, ...]


def is_a(thing: object, library: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, which is not imported for the purpose."""
    return library in sys.modules and isinstance(thing, getattr(sys.modules[library], name, ()))


def is_adapter_layer(module: nn.Module) -> bool:
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_trained_copy(module: nn.Module) -> bool:
    """Whether the module is PEFT's wrapper for `modules_to_save` or for trainable tokens."""
    return is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def walk(module: nn.Module, prefix: str = "") -> Iterator[Node]:
    """Yields every module in `state_dict` order, without wrappers and what belongs to adapters."""
    wrappers = []
    while (inner := wrapped(module)) is not None:
        wrappers.append(module)
        module = inner
    yield Node(prefix, module, tuple(wrappers))
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")


def peft_configs(node: Node) -> dict[str, Any]:
    """Returns the configs, by adapter name, that PEFT keeps at this node."""
    found: dict[str, Any] = {}
    for module in (*node.wrappers, node.module):
        # Not getattr: wrappers forward it, and a miss on a module is slow.
        for attribute in ("peft_config", "_peft_config"):
            if isinstance(configs := vars(module).get(attribute), dict):
                found.update(configs)
    return found


def wrapped(module: nn.Module) -> nn.Module | None:
    """Returns the module that a wrapper of torch, DeepSpeed or PEFT holds, or None if `module` is no wrapper."""
    children = module._modules
    for name in TORCH_WRAPPERS:
        if name in children:
            return children[name]
    if "module" in children and (
        isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        or is_a(module, "deepspeed.runtime.engine", "DeepSpeedEngine")
    ):
        return children["module"]
    if "peft" not in sys.modules or not children:
        return None
    if is_a(module, "peft", "PeftModel") or is_a(module, "peft", "PeftMixedModel"):
        return children["base_model"]
    if is_a(module, "peft.tuners.tuners_utils", "BaseTuner"):
        return children["model"]
    if is_adapter_layer(module):
        return children.get("base_layer")
    if is_trained_copy(module):
        return children.get("token_adapter", children.get("original_module"))
    return None
