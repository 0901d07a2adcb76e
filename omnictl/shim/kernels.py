"""Finds the tensors that an engine keeps outside its parameters: on a quantisation method, or in a kernel's config."""

from __future__ import annotations

import types
from typing import Any

import torch

#: Names of attributes, keys and indices, from one object to a tensor that it holds.
Path = tuple[Any, ...]

_DEEPEST = 6
_OPAQUE = (torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def tensors_within(root: object) -> dict[Path, torch.Tensor]:
    """The tensors that `root` holds in attributes, lists, tuples and dicts. Other modules are not searched."""
    found: dict[Path, torch.Tensor] = {}
    seen = {id(root)}
    level = {(key,): value for key, value in _members(root).items()}
    for _ in range(_DEEPEST):
        below: dict[Any, Any] = {}
        for path, value in level.items():
            if isinstance(value, torch.Tensor):
                found[path] = value
            elif not isinstance(value, _OPAQUE) and id(value) not in seen:
                seen.add(id(value))
                below |= {(*path, key): member for key, member in _members(value).items()}
        level = below
    return found


def tensor_at(root: object, path: Path) -> torch.Tensor | None:
    """The tensor that `root` now holds where `tensors_within` found one."""
    for key in path:
        root = _members(root).get(key)
    return root if isinstance(root, torch.Tensor) else None


def _members(value: object) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    members = getattr(value, "__dict__", {})
    return members if isinstance(members, dict) else {}
