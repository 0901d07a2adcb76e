"""A Megatron-Core model as shards of its Hugging Face checkpoint, by Megatron-Bridge's mappings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from omnictl.errors import Error, Reason
from omnictl.shard import Shard
from omnictl.sources.names import DERIVED

__all__ = ["shards"]

_Views = list[tuple[str, Shard]]

#: Bridge's mappings, by exact class. A model's own subclass may convert values in its export, and still inherit local
#: views that do not.
_MAPPINGS = "megatron.bridge.models.conversion.param_mapping"
_PLAIN = ("Auto", "ColumnParallel", "Direct", "GatedMLP", "Replicated", "RowParallel")
_PACKED = ("FusedExpert", "FusedGatedExpert")
_VOCABULARIES = ("word_embeddings.weight", "output_layer.weight")


def shards(bridge: Any, model: Any, tasks: Sequence[Any] | None = None) -> dict[str, list[Shard]]:
    """Returns this rank's source for `update_weights` or `verify`. Every rank calls it, anew for each update.

    `bridge` is the model's `AutoBridge`. `tasks` is `bridge.get_conversion_tasks(model)`, which is slow and may be
    kept. A tensor that has no local view is gathered within its pipeline stage, and each rank keeps a slice of it.
    """
    chunks = list(model) if isinstance(model, (list, tuple)) else [model]
    tasks = bridge.get_conversion_tasks(chunks) if tasks is None else tasks
    if any(".to_wrap." in name or ".adapter." in name for chunk in chunks for name, _ in chunk.named_parameters()):
        raise Error(
            Reason.INVALID_ARGUMENT,
            "the model has an adapter, which its shards would leave out; send bridge.export_hf_weights(model) instead",
        )
    source: dict[str, list[Shard]] = {}
    to_gather = []
    for task in tasks:
        if task.param_weight is not None:
            views = _local_views(bridge, task)
            for name, shard in views:
                source.setdefault(name, []).append(shard)
            if not views:
                to_gather.append(task)
    if to_gather:
        source.update(_gathered(bridge, chunks, to_gather))
    return source


def _local_views(bridge: Any, task: Any) -> _Views:
    """Returns views of a task's weight as checkpoint shards, or none if the weight must be gathered.

    All ranks of a stage come to the same answer.
    """
    mapping = type(task.mapping)
    kind = mapping.__name__.removesuffix("Mapping") if mapping.__module__ == _MAPPINGS else None
    if task.export_hook is not None or kind not in (*_PLAIN, *_PACKED, "QKV"):
        return []
    try:
        views = _of_qkv(task) if kind == "QKV" else _of_mapping(task, task.mapping)
    except ValueError:  # the weight is quantised, interleaved, permuted or not in bf16
        return []
    if kind in _PACKED:
        views = _packed(task, views)
    elif task.global_param_name.endswith(_VOCABULARIES):
        views = [(name, _unpadded(shard, bridge)) for name, shard in views]
    return [] if _is_modified(bridge, task, views) else views


def _of_mapping(task: Any, mapping: Any) -> _Views:
    views = []
    for view in mapping.local_hf_params(
        task.param_weight, global_param_name=task.global_param_name, megatron_module=task.megatron_module
    ):
        offset = [0] * view.weight.ndim
        if view.shard_dim is not None:
            offset[view.shard_dim] = task.mapping.tp_rank * view.weight.shape[view.shard_dim]
        views.append((view.name, Shard(view.weight.detach(), view.global_weight_shape, offset)))
    return views


def _of_qkv(task: Any) -> _Views:
    """Splits a fused QKV weight. A rank holds whole query groups, each as its queries, its key and its value."""
    mapping, config = task.mapping, task.megatron_module.config
    groups = config.num_query_groups
    head = config.kv_channels or config.hidden_size // config.num_attention_heads
    if groups % mapping.tp_size or getattr(config, "attention_output_gate", False):
        return []
    [(_, fused)] = _of_mapping(task, mapping._tp_mapping)
    sizes = [config.num_attention_heads // groups * head, head, head]
    views = []
    for group, rows in enumerate(fused.tensor.split(sum(sizes)), fused.offset[0] // sum(sizes)):
        for key, part in zip("qkv", rows.split(sizes), strict=True):
            shape, offset = (groups * len(part), *part.shape[1:]), (group * len(part), *fused.offset[1:])
            views.append((mapping.hf_param[key], Shard(part, shape, offset)))
    return views


def _packed(task: Any, views: _Views) -> _Views:
    """Places one expert's projections in the checkpoint's tensor, which stacks all experts, with gate before up."""
    from megatron.bridge.utils.common_utils import extract_expert_number_from_param

    mapping = task.mapping
    expert = extract_expert_number_from_param(task.global_param_name)
    experts = task.megatron_module.config.num_moe_experts
    packed = []
    for index, (_, shard) in enumerate(views):
        tensor = shard.tensor
        rows, *columns = shard.shape
        top, *left = shard.offset
        shape, offset = [len(views) * rows, *columns], [index * rows + top, *left]
        if mapping.transpose_on_export and tensor.ndim == 2:
            tensor, shape, offset = tensor.T, shape[::-1], offset[::-1]
        packed.append((mapping.hf_param, Shard(tensor[None], (experts, *shape), (expert, *offset))))
    return packed


def _unpadded(shard: Shard, bridge: Any) -> Shard:
    """Cuts off the rows by which Megatron has padded a vocabulary."""
    config = getattr(bridge.hf_pretrained, "config", bridge.hf_pretrained).get_text_config()
    rows = min(shard.shape[0], getattr(config, "vocab_size", shard.shape[0]))
    top = min(shard.offset[0], rows)
    return Shard(shard.tensor[: rows - top], (rows, *shard.shape[1:]), (top, *shard.offset[1:]))


def _is_modified(bridge: Any, task: Any, views: _Views) -> bool:
    """Whether the model's bridge changes these tensors after their mapping, as some do to transpose or quantise."""
    tensors = {name: shard.tensor for name, shard in views}
    state = getattr(bridge.hf_pretrained, "state", {})
    try:
        after = bridge._model_bridge.maybe_modify_converted_hf_weight(task, dict(tensors), state)
    except (AssertionError, RuntimeError, ValueError):  # the bridge expects whole tensors
        return True
    kept = {name: id(tensor) for name, tensor in after.items() if not name.endswith(DERIVED)}
    return kept != {name: id(tensor) for name, tensor in tensors.items()}


def _gathered(bridge: Any, chunks: list[Any], tasks: list[Any]) -> Iterator[tuple[str, list[Shard]]]:
    """Has Bridge gather tensors within the pipeline stage, and keeps this rank's rows of each."""
    from megatron.core import parallel_state

    stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    options = {"show_progress": False, "merge_adapter_weights": False, "current_pp_stage_only": True}
    for name, whole in bridge.export_hf_weights(chunks, conversion_tasks=tasks, **options):
        flat: torch.Tensor = whole.detach().reshape(-1)
        rows = len(whole) if whole.ndim else 1
        start, end = ((stage.rank() + edge) * rows // stage.size() * (len(flat) // rows) for edge in (0, 1))
        yield name, [Shard.flat(flat[start:end].clone(), whole.shape, start)]
