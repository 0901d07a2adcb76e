"""Adapters in SGLang's own LoRA manager, which keeps each on the host and refills an evicted slot from there."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from omnictl.shim import LoraPair
from omnictl.shim.adapters import refuse_high_ranks, refuse_misshapen, refuse_unbound
from omnictl.shim.errors import Error, Reason, listing
from omnictl_sglang import compat
from omnictl_sglang.compat import FusedMoEWithLoRA, LoRARef, QKVParallelLinear

ID_PREFIX = "omnictl-"
#: Mixtral's names for an expert's projections.
EXPERT_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
#: What SGLang cuts the `in_proj_qkv` of Qwen3.5's linear attention into.
_LINEAR_ATTENTION = ("in_proj_q", "in_proj_k", "in_proj_v")
#: The parts of a module's name that a checkpoint has and SGLang lacks, or the other way round.
_NESTING = frozenset({"model", "backbone", "language_model", "thinker", "self_attn"})


def lora_id(adapter_id: int) -> str:
    """The id by which a request names an adapter to the scheduler. It also keys the radix cache."""
    return f"{ID_PREFIX}{adapter_id}"


class Target(NamedTuple):
    """A module that an adapter may change: SGLang's name for it, and its weight's shape."""

    name: str
    rows: int
    columns: int


class Adapters:
    """Adds and removes adapters on one rank."""

    def __init__(self, manager: Any, spell: Callable[[str], str]) -> None:
        """`spell` turns the name of a setting into what the user must write."""
        self._manager = manager
        self._spell = spell

    def add(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        tensors, rank = self._tensors(pairs)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all"}
        reference = _reference(adapter_id)
        self.remove(adapter_id)
        try:
            result = self._manager.load_lora_adapter_from_tensors(reference, tensors, config)
            if not result.success:
                raise ValueError(result.error_message)
            self._try_loading(reference.lora_id)
        except Exception as error:
            self.remove(adapter_id)
            raise Error(Reason.BAD_ADAPTER, f"SGLang cannot hold this adapter: {error}") from error

    def remove(self, adapter_id: int) -> None:
        compat.unload_adapter(self._manager, _reference(adapter_id))

    def held(self) -> list[int]:
        """The ids of our adapters that SGLang's manager holds."""
        return [int(name.removeprefix(ID_PREFIX)) for name in self._manager.loras if name.startswith(ID_PREFIX)]

    def _tensors(self, pairs: Mapping[str, LoraPair]) -> tuple[dict[str, torch.Tensor], int]:
        """The adapter's tensors as SGLang takes them, and its rank.

        SGLang wants one rank for all modules, and every part of a fused layer. What the adapter lacks is zeros.
        """
        manager = self._manager
        pairs = dict(self._split_linear_attention(pairs))
        refuse_unbound(
            [module for module in pairs if _common_name(module) not in self._targets],
            f"it has them on {listing(sorted(manager.target_modules), 20)}. If the adapter is for this model, add "
            f"the others to {self._spell('lora_target_modules')} and restart the engine",
        )
        targets = {module: self._targets[_common_name(module)] for module in pairs}
        refuse_misshapen(pairs, {module: (target.rows, target.columns) for module, (target, _) in targets.items()})
        refuse_high_ranks(pairs, manager.max_lora_rank, self._spell("max_lora_rank"))
        given: dict[Target, LoraPair] = {}
        for module, (target, siblings) in targets.items():
            a, b = given[target] = pairs[module]
            for sibling in siblings:
                given.setdefault(sibling, LoraPair(a.new_zeros(0, sibling.columns), b.new_zeros(sibling.rows, 0)))
        rank = max(len(pair.a) for pair in pairs.values())
        tensors = {}
        for target, (a, b) in given.items():
            a, b = pad(a, (0, 0, 0, rank - len(a))), pad(b, (0, rank - len(a)))
            if target.name.endswith("embed_tokens"):
                a, b = b.T, a.T
            tensors[f"{target.name}.lora_A.weight"] = a.to(manager.dtype).contiguous()
            tensors[f"{target.name}.lora_B.weight"] = b.to(manager.dtype).contiguous()
        return tensors, rank

    def _split_linear_attention(self, pairs: Mapping[str, LoraPair]) -> Iterator[tuple[str, LoraPair]]:
        """Yields the pairs, with each `in_proj_qkv` cut into the three parts that SGLang has."""
        for module, pair in pairs.items():
            parent, _, leaf = module.rpartition(".")
            parts = [f"{parent}.{part}" for part in _LINEAR_ATTENTION] if leaf == "in_proj_qkv" else []
            rows = [self._targets[name][0].rows for name in map(_common_name, parts) if name in self._targets]
            if rows and sum(rows) == len(pair.b):
                yield from ((part, LoraPair(pair.a, b)) for part, b in zip(parts, pair.b.split(rows), strict=True))
            else:
                yield module, pair

    @functools.cached_property
    def _targets(self) -> dict[str, tuple[Target, list[Target]]]:
        """Each module that an adapter may name, with those that SGLang loads together with it."""
        manager = self._manager
        groups = [
            group for block in manager.lora_modules for name, layer in block.items() for group in _groups(name, layer)
        ]
        # A slot keeps an evicted adapter's head if the next one has only an embedding, and the other way round.
        shape = manager.base_hf_config.vocab_size, manager.base_hf_config.hidden_size
        ends = {"model.embed_tokens": manager.embed_tokens_module, "lm_head": manager.lm_head_module}
        groups.append([Target(name, *shape) for name, layer in ends.items() if layer is not None])
        return {_common_name(target.name): (target, group) for group in groups for target in group}

    def _try_loading(self, name: str) -> None:
        """Loads the adapter into a slot on the meta device, to find errors now.

        SGLang itself would first load it in a request's step, where a failure ends the engine.
        """
        manager = self._manager
        self._meta_pool.load_lora_weight_to_buffer(
            name, 0, manager.loras[name], manager.lora_modules, manager.embed_tokens_module, manager.lm_head_module
        )

    @functools.cached_property
    def _meta_pool(self) -> Any:
        pool = copy.copy(self._manager.memory_pool)
        pool.pin_memory_available = False
        for name, value in vars(pool).items():
            if name.endswith("_buffer"):
                setattr(pool, name, tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), value))
        return pool


def _reference(adapter_id: int) -> Any:
    name = lora_id(adapter_id)
    return LoRARef(lora_id=name, lora_name=name, lora_path=name, pinned=False)


def _common_name(module: str) -> str:
    """One name for a module in the checkpoint and in SGLang, which nest the language model in different ways."""
    module = re.sub(r"(?<=\d\.)w[123]$", lambda found: EXPERT_NAMES[found[0]], module)
    return ".".join(part for part in module.split(".") if part not in _NESTING)


def _groups(name: str, wrapper: Any) -> list[list[Target]]:
    """The modules that one LoRA layer covers, in groups that SGLang loads together."""
    layer: Any = getattr(wrapper, "base_layer", None)
    parent, _, leaf = name.rpartition(".")
    if isinstance(wrapper, FusedMoEWithLoRA):
        outer, inner = layer.hidden_size, layer.intermediate_size_per_partition * layer.moe_tp_size
        inward = ["gate_proj", "up_proj"] if layer.moe_runner_config.is_gated else []
        experts = [f"{name}.{expert}" for expert in range(layer.num_experts)]
        ups = [[Target(f"{expert}.{part}", inner, outer) for part in inward] for expert in experts]
        downs = [[Target(f"{expert}.down_proj", outer, inner)] for expert in experts]
        return ups + downs
    if not hasattr(layer, "output_size"):
        return []
    parts: dict[str, int] = {}
    if isinstance(layer, QKVParallelLinear):  # Its output_sizes count the heads that ranks replicate.
        heads = layer.total_num_kv_heads
        q, k, v = layer.total_num_heads * layer.head_size, heads * layer.head_size, heads * layer.v_head_size
        parts = {"q_proj": q, "k_proj": k, "v_proj": v}
    elif leaf == "gate_up_proj":
        parts = dict(zip(("gate_proj", "up_proj"), layer.output_sizes, strict=False))
    elif leaf == "in_proj_qkvz" and len(layer.output_sizes) == 4:
        parts = dict(zip((*_LINEAR_ATTENTION, "in_proj_z"), layer.output_sizes, strict=True))
    elif leaf == "fused_qkv_a_proj_with_mqa":
        first = wrapper.first_output_dim
        parts = {"q_a_proj": first, "kv_a_proj_with_mqa": layer.output_size - first}
    fused = Target(name, sum(parts.values()) or layer.output_size, layer.input_size)
    return [[fused], [Target(f"{parent}.{part}", rows, layer.input_size) for part, rows in parts.items()]]
