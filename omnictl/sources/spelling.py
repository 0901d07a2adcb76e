"""Fits a tensor to the engine's checkpoint, where transformers holds the same model in another way.

A model's name in memory, in a trainer's save and on the hub may all differ, and a `state_dict()` does not tell its
architecture. So the engine's own names decide. A name that the engine has is never changed.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch

from omnictl.recent import Recent

#: The shape of each tensor that the engines hold, by name.
Shapes = Mapping[str, Sequence[int]]

#: Names of the models that have several spellings. For the rest, the engine need not be asked.
VARIABLE = re.compile(r"(?<![^.])(?:language_model|vision_tower|visual|experts|block_sparse_moe|mixer|wte|gpt_neox)\.")
PACKED = re.compile(r"((?:.*\.)?)experts\.(gate_up_proj|up_proj|down_proj)(?:\.weight)?")

_NESTING = re.compile(r"^(?:model\.|language_model\.|backbone\.|transformer\.(?=wte\.|wpe\.|h\.|ln_f\.))+")
_SYNONYMS = (
    ("vision_tower.vision_model.", "vision_tower."),
    (".block_sparse_moe.", ".mlp."),
    (".mlp.router.layer.", ".mlp.gate."),  # Granite
    (".mlp.router.", ".mlp.gate."),  # Granite and Phi
    (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),  # Granite
    (".mlp.output_linear.weight", ".mlp.experts.down_proj"),  # Granite
    (".mlp.gate.moe_statics.", ".mlp.moe_statics."),  # ERNIE
    ("embed_out.", "lm_head."),  # GPT-NeoX
)
#: The projections in each packed tensor, as most checkpoints name them and as Mixtral's does.
_PROJECTIONS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",), ("w3",)),
    "down_proj": (("down_proj",), ("w2",)),
}
_REMEMBERED = 8


class Experts(NamedTuple):
    #: For each projection in a packed tensor, the name of each expert's.
    modules: list[list[str]]
    #: Whether the engine has that many experts.
    fits: bool
    interleaved: bool


class Spelling:
    """One engine's names."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        counts = collections.Counter(map(_essence, shapes))
        self._names = {_essence(name): name for name in shapes if counts[_essence(name)] == 1}
        self._experts: dict[tuple[str, int], list[list[str]]] = {}

    def name(self, name: str) -> str:
        """Returns the engine's name for a tensor, or `name` itself if the engine has none."""
        return name if name in self.shapes else self._names.get(_essence(name), name)

    def parts(self, name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        """Returns views of one of transformers' packed tensors of experts, as the engine's checkpoint has them."""
        match = PACKED.fullmatch(name) if tensor.ndim == 3 else None
        if not match:
            return [(name, tensor)]
        count, rows, _ = tensor.shape
        if name in self.shapes:
            return [(name, tensor.detach().mT if self.is_transposed(name, tensor.shape) else tensor)]
        if (name, count) not in self._experts:
            self._experts[name, count] = self._expert_names(match[1], match[2], count)
        names = self._experts[name, count]
        if not names or rows % len(names):
            return [(name, tensor)]
        stacks = tensor.detach().chunk(len(names), dim=1)
        return [
            pair for some, stack in zip(names, stacks, strict=True) for pair in zip(some, stack.unbind(0), strict=True)
        ]

    def is_transposed(self, name: str, shape: Sequence[int]) -> bool:
        """Whether the engine has these packed experts the other way round, as transformers turns Qwen3-VL's on load."""
        if len(shape) != 3 or shape[1] == shape[2] or not PACKED.fullmatch(name):
            return False
        return tuple(self.shapes.get(name, ())) == (shape[0], shape[2], shape[1])

    def module(self, name: str) -> str:
        return self.name(f"{name}.weight").removesuffix(".weight")

    def is_packed(self, module: str) -> bool:
        return bool(PACKED.fullmatch(module)) and len(self.shapes.get(self.name(f"{module}.weight"), ())) != 2

    def experts(self, packed: str, count: int) -> Experts:
        """Returns the modules that an adapter on one of transformers' packed tensors stands for."""
        match = PACKED.fullmatch(packed)
        packed = self.name(packed)
        assert match is not None
        if names := self._expert_names(match[1], match[2], count + 1):
            fits = names[0][-2] in self.shapes and names[0][-1] not in self.shapes
            return Experts([[name.removesuffix(".weight") for name in some[:-1]] for some in names], fits, False)
        block = packed.rpartition("experts.")[0] or match[1]
        parts = _PROJECTIONS[match[2]][0]
        modules = [[f"{block}experts.{expert}.{part}" for expert in range(count)] for part in parts]
        fits = self.shapes.get(packed, [count])[0] == count
        return Experts(modules, fits, is_interleaved(f"{block}experts", self.shapes))

    def _expert_names(self, parent: str, packed: str, count: int) -> list[list[str]]:
        for parts in _PROJECTIONS[packed]:
            first = self.name(f"{parent}experts.0.{parts[0]}.weight")
            if first in self.shapes:
                block = first.rpartition("experts.0.")[0]
                return [[f"{block}experts.{expert}.{part}.weight" for expert in range(count)] for part in parts]
        return []


def is_interleaved(experts: str, names: Container[str]) -> bool:
    """Whether the gate's and the up projection's outputs alternate, as in GPT-OSS, whose experts alone have biases."""
    return f"{experts}.gate_up_proj_bias" in names


#: By the id of the shapes. A spelling keeps its shapes alive, so no other object can get that id.
_recent: Recent[int, Spelling] = Recent(_REMEMBERED)


def spelling_of(shapes: Shapes) -> Spelling:
    spelling = _recent.get(id(shapes))
    if spelling is None:
        spelling = _recent[id(shapes)] = Spelling(shapes)
    return spelling


def _essence(name: str) -> str:
    """Returns what all spellings of a name have in common."""
    name = _NESTING.sub("", name)
    for rare, usual in _SYNONYMS:
        name = name.replace(rare, usual)
    return name
