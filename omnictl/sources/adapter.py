"""An adapter from any source, as a PEFT config and tensors under the checkpoint's module names."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from omnictl.errors import Error, Reason, listing
from omnictl.shard import shards_in, with_values
from omnictl.sources.adapter_files import read_saved
from omnictl.sources.community import as_diffusers
from omnictl.sources.files import Disk, StrPath
from omnictl.sources.generators import of_one_step
from omnictl.sources.layout import ModuleLayout, Scan, layout_of
from omnictl.sources.lora_config import MERGE, Scale, Scales, as_config, targeted_parameters, with_scales
from omnictl.sources.merge import active_adapters, parameter_of
from omnictl.sources.names import PEFT_PREFIX, Patterns, is_ignored, patterns_of, strip_torch_wrappers, strip_wrappers
from omnictl.sources.spelling import PACKED

#: A value is a tensor, or shards of one.
Tensors = dict[str, Any]
Adapter = tuple[dict[str, Any], Tensors, dict[str, Scale]]

# A live key has the adapter's name after the half; a saved one has none.
_HALF = re.compile(r"(.+)\.(?:lora_([AB])|lora(?:_linear_layer\.|[._])(down|up))(?:\.([^.]+))?\.weight")
_EMBEDDING_HALF = re.compile(r"(.+)\.(lora_embedding_[AB])(?:\.([^.]+))?")
_KOHYA_MODULE = re.compile(r"lora_(?:unet|te\d?|transformer)_[^.]*")
_EXPERTS_HALF = re.compile(r"((?:.+\.)?experts)((?:\.base_layer)*)(\.lora_[AB]\.weight)")
_FIRST_HALVES = (".lora_A.weight", ".lora_embedding_A")


def read_adapter(
    source: Any,
    *,
    config: Any = None,
    adapter: str | None = None,
    component: str = "",
    ignore: Sequence[str] = (),
    on_engine: bool = False,
    roots: Iterable[StrPath] = (),
) -> tuple[str, Tensors]:
    """Returns the config as JSON, and tensors keyed "MODULE.lora_A.weight" or "MODULE.lora_embedding_A", likewise B.

    `source` is a model with PEFT layers, a PEFT or diffusers folder or file, or tensors with a `config`. Modules
    come without `component`'s prefix, and the config gives them the same scales with it. Keys that are not halves
    of pairs are passed on, for the worker to check or refuse, unless `ignore` matches them. A pair on packed experts
    has the packed tensor's name as its MODULE.
    """
    patterns = patterns_of(ignore)
    configs = {} if config is None else {"": as_config(config)}
    if isinstance(source, nn.Module):
        if configs:
            raise Error(Reason.INVALID_ARGUMENT, "a PEFT model brings its own config; pass `config` only with tensors")
        settings, tensors, scales = _from_model(source, adapter, patterns)
    elif isinstance(source, str | os.PathLike):
        settings, tensors, scales = _from_disk(
            Disk(Reason.BAD_ADAPTER, roots, on_engine), source, configs, adapter, component, patterns
        )
    else:
        tensors = _canonical(_collect(source), adapter, patterns)
        if not configs and not all(f"{module}.alpha" in tensors for module in _ranks(tensors)):
            raise _bad("an adapter's tensors do not tell its scale; pass its LoraConfig as `config`")
        settings, tensors, scales = _scaled(tensors, configs, patterns)
    if not scales and not any(map(shards_in, tensors.values())):
        among = listing(tensors, 3) or "no tensors"
        raise _bad(f"no lora_A tensor among {among}; send weights with update_weights or `omnictl push`")
    return json.dumps(with_scales(settings, scales, f"{component}." if component else "")), tensors


def joint_config(configs: Sequence[str], keys: Sequence[Sequence[str]], component: str) -> str:
    """Merges the configs of a trainer's ranks, each of which has its own config for the `keys` that it holds."""
    scales: dict[str, Scale] = {}
    for config, own in zip(configs, keys, strict=True):
        rules = Scales(json.loads(config))
        for module in (key.removesuffix(half) for key in own for half in _FIRST_HALVES if key.endswith(half)):
            if scales.setdefault(module, rules.of(module)) != rules.of(module):
                raise _bad(f"the trainer's ranks give {module} different scales; pass the same config on each")
    return json.dumps(with_scales(json.loads(configs[0]), scales, f"{component}." if component else ""))


def _from_model(model: nn.Module, adapter: str | None, ignore: Patterns) -> Adapter:
    layout, scan = layout_of(model)
    configs = layout.peft_configs(scan)
    if not configs:
        raise _bad(f"this {type(model).__name__} has no PEFT adapter; send its weights with update_weights")
    if adapter is None:
        active = (len(configs) > 1 and active_adapters(layout, scan)) or list(configs)
        if len(active) > 1:
            raise _bad(f"the adapters {listing(active)} are all active; pick one with `adapter`, or {MERGE}")
        adapter = active[0]
    if adapter not in configs:
        raise Error(Reason.UNKNOWN_ADAPTER, f"the model has no adapter {adapter!r}; it has {listing(configs)}")
    config = _without_copies(as_config(configs[adapter]), ignore)
    Scales(config)  # refuses a config that is not plain LoRA
    _check_frozen(layout, scan, ignore)
    tensors, scales = {}, {}
    # Looking an attribute up on a module is slow, so this reads the tables behind them.
    for prefix, positions in layout.adapted.items():
        children = vars(scan.modules[positions[0]])["_modules"]
        if "modules_to_save" in children and adapter in children["modules_to_save"]:
            copied = [name for name in layout.slots if name.startswith(prefix)]
            if not all(is_ignored(ignore, layout.renamed.get(name, name)) for name in copied):
                raise _bad(f"{prefix[:-1]} is trained whole (modules_to_save), which no adapter can hold; {MERGE}")
        # Adapters on several parameters of one module, such as packed experts, wrap one another.
        for layer in (vars(scan.modules[position]) for position in positions):
            if adapter not in layer.get("scaling", ()):
                continue
            module = _module_of(layout, prefix, layer.get("parameter_name", "weight"))
            children = layer["_modules"]
            if ignore and is_ignored(ignore, f"{module}.lora_A.weight"):
                continue
            scales[module] = Scale(layer["r"][adapter], float(layer["scaling"][adapter]))
            for half in ("A", "B"):
                linear = children[f"lora_{half}"]._modules.get(adapter)
                if linear is not None:
                    tensors[f"{module}.lora_{half}.weight"] = parameter_of(scan, linear, "weight").detach()
                else:
                    halves = children[f"lora_embedding_{half}"]
                    tensors[f"{module}.lora_embedding_{half}"] = parameter_of(scan, halves, adapter).detach()
    return config, tensors, scales


def _module_of(layout: ModuleLayout, prefix: str, parameter: str) -> str:
    """Returns the name that a pair goes under. For packed experts, that is the parameter's name."""
    if parameter != "weight" and PACKED.fullmatch(prefix + parameter):
        return prefix + parameter
    weight = layout.renamed.get(prefix + parameter, "")
    if not weight.endswith(".weight"):
        raise _bad(f"{prefix[:-1]} has no weight of its own in the model's checkpoint; {MERGE}")
    return weight.removesuffix(".weight")


def _check_frozen(layout: ModuleLayout, scan: Scan, ignore: Patterns) -> None:
    """Refuses a model whose base is being trained too, since the adapter alone would not stand for it."""
    trained = [
        layout.renamed.get(name, name) for name, slot in layout.slots.items() if scan.tensors[slot].requires_grad
    ]
    if left_out := [name for name in trained if not is_ignored(ignore, name, layout.aliases.get(name, name))]:
        raise _bad(
            f"{listing(left_out, 3)} are not frozen, and an adapter cannot hold their training; {MERGE}, "
            "or send them with update_weights(model, merge=False) and name them in add_lora's `ignore`"
        )


def _without_copies(config: dict[str, Any], ignore: Patterns) -> dict[str, Any]:
    """With `ignore`, drops `modules_to_save`: the tensors alone then tell whether a module is still trained whole."""
    return {**config, "modules_to_save": None} if ignore and config.get("modules_to_save") else config


def _from_disk(
    disk: Disk, path: StrPath, configs: dict[str, dict[str, Any]], adapter: str | None, component: str, ignore: Patterns
) -> Adapter:
    saved = read_saved(disk, path, adapter)
    wanted = {key: tensor for key, tensor in saved.tensors.items() if not is_ignored(ignore, key)}
    if not (configs or saved.configs) and (converted := as_diffusers(wanted)):
        saved = saved._replace(tensors=converted)
    configs = configs or saved.configs
    by_peft = saved.path.stem == "adapter_model" or any(key.startswith(PEFT_PREFIX) for key in saved.tensors)
    if by_peft and not configs:
        raise _bad(f"there is no adapter_config.json beside {saved.path}; put it there, or pass `config`")
    tensors = _canonical(saved.tensors, None if by_peft else adapter, ignore)
    prefix = f"{component}."
    if component and not by_peft and any(key.startswith(prefix) for key in tensors):
        tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        configs = {key.removeprefix(prefix): config for key, config in configs.items() if key in ("", prefix)}
    elif component and configs and "" not in configs:
        raise _bad(f"{saved.path} has no adapter for {component}, only for {listing(key[:-1] for key in configs)}")
    return _scaled(tensors, configs, ignore)


def _collect(source: Any) -> Tensors:
    kinds = "a PEFT model, a path, or a mapping or an iterable of (name, tensor)"
    if not isinstance(source, Iterable) or isinstance(source, bytes | torch.Tensor):
        raise Error(Reason.INVALID_ARGUMENT, f"an adapter is {kinds}, not a {type(source).__name__}")
    tensors: Tensors = {}
    for item in source.items() if isinstance(source, Mapping) else of_one_step(source):
        match item:
            case (str(key), torch.Tensor() as tensor):
                if key in tensors:
                    raise Error(Reason.DUPLICATE_TENSOR, f"{key} is given twice")
                # A generator may fill the same buffer again for its next tensor.
                tensors[key] = tensor.detach() if isinstance(source, Mapping) else tensor.detach().clone()
            case (str(key), value) if shards := shards_in(value):
                if not isinstance(source, Mapping):
                    shards = [with_values(shard, shard.tensor.detach().clone()) for shard in shards]
                if key in tensors and not shards_in(tensors[key]):
                    raise Error(Reason.DUPLICATE_TENSOR, f"{key} is given twice")
                tensors[key] = [*tensors.get(key, ()), *shards]
            case _:
                raise Error(Reason.INVALID_ARGUMENT, f"an adapter is {kinds}; it cannot hold {item!r:.80}")
    return tensors


def _canonical(tensors: Tensors, adapter: str | None, ignore: Patterns) -> Tensors:
    """Returns one adapter's tensors under the protocol's keys.

    `base_layer` stays in a key, or the keys of two packed experts would collide.
    """
    ddp = all(strip_torch_wrappers(key).startswith("module.") for key in tensors)
    parsed = [_parse(strip_torch_wrappers(key).removeprefix("module." if ddp else "")) for key in tensors]
    owners = list(dict.fromkeys(owner for _, owner in parsed if owner))
    if adapter is None and len(owners) > 1:
        raise _bad(f"the tensors are those of the adapters {listing(owners)}; pick one with `adapter`")
    if adapter is not None and owners and adapter not in owners:
        raise Error(Reason.UNKNOWN_ADAPTER, f"no tensor is of the adapter {adapter!r}, only of {listing(owners)}")
    found = {}
    for (key, owner), tensor in zip(parsed, tensors.values(), strict=True):
        if ignore and is_ignored(ignore, key, strip_wrappers(key)):
            continue
        if adapter is None or owner in (None, adapter):
            if key in found:
                raise Error(Reason.DUPLICATE_TENSOR, f"two of the adapter's keys mean {key}")
            found[key] = tensor
    modules = _ranks(found)
    if flat := [module for module in modules if _KOHYA_MODULE.fullmatch(module)]:
        raise _bad(
            f"kohya's names, such as {flat[0]}, do not tell where their dots were; "
            "load the file with diffusers' load_lora_weights, then send the pipeline's transformer or unet"
        )
    return found


def _parse(key: str) -> tuple[str, str | None]:
    """Returns a key without PEFT's prefix and the adapter's name, and that name if the key has one."""
    key = key.removeprefix(PEFT_PREFIX)
    if match := _HALF.fullmatch(key):
        return f"{match[1]}.lora_{match[2] or ('A' if match[3] == 'down' else 'B')}.weight", match[4]
    if match := _EMBEDDING_HALF.fullmatch(key):
        return f"{match[1]}.{match[2]}", match[3]
    return key, None


def _with_experts_named(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Names the packed tensor that each pair is for.

    PEFT's keys tell two of them apart only by how deeply their wrappers are nested.
    """
    halves = {key: match for key in tensors if (match := _EXPERTS_HALF.fullmatch(key))}
    depths: dict[str, int] = {}
    for match in halves.values():
        depths[match[1]] = max(depths.get(match[1], 0), match[2].count(".") + 1)
    parameters = {module: targeted_parameters(config, module) for module in depths}
    if unknown := [module for module, depth in depths.items() if len(parameters[module]) != depth]:
        raise _bad(
            f"the config's target_parameters do not tell which packed tensors of {listing(unknown, 1)} the pairs are "
            "for; pass the config as PEFT has completed it, which is model.peft_config[NAME]"
        )
    names = {}
    for key, match in halves.items():
        module, wrappers, half = match.groups()
        parameter = parameters[module][-1 - wrappers.count(".")]
        names[key] = f"{module}.{parameter}{half}"
    return {names.get(key, key): tensor for key, tensor in tensors.items()}


def _ranks(tensors: Tensors) -> dict[str, int]:
    """Returns each module's rank, which is the first dimension of its A, and at least 1."""
    ranks = {}
    for key, value in tensors.items():
        for half in _FIRST_HALVES:
            if key.endswith(half):
                shape = (shards_in(value) or [value])[0].shape
                ranks[key.removesuffix(half)] = max(shape[0], 1) if shape else 1
    return ranks


def _scaled(tensors: Tensors, configs: dict[str, dict[str, Any]], ignore: Patterns) -> Adapter:
    """Finds each module's scale: from its `.alpha` tensor, else its component's config, else 1, as diffusers does."""
    configs = {prefix: _without_copies(config, ignore) for prefix, config in configs.items()}
    rules = {prefix: Scales(config) for prefix, config in configs.items()}
    first = next(iter(configs.values()), {"peft_type": "LORA"})
    tensors = _with_experts_named(tensors, first)
    scales = {}
    for module, rank in _ranks(tensors).items():
        prefix = next((prefix for prefix in rules if module.startswith(prefix)), None)
        alpha = tensors.pop(f"{module}.alpha", None)
        if alpha is not None:
            if alpha.numel() != 1 or not alpha.float().isfinite():
                raise _bad(f"{module}.alpha must be one finite number")
            scales[module] = Scale(rank, float(alpha) / rank)
        elif prefix is None:
            scales[module] = Scale(rank, 1.0)
        else:
            own = module.removeprefix(prefix)
            bare = "weight" in targeted_parameters(configs[prefix], own)  # PEFT's patterns then see its whole name
            scales[module] = rules[prefix].of(f"{own}.weight" if bare else own)
    return first, tensors, scales


def _bad(message: str) -> Error:
    return Error(Reason.BAD_ADAPTER, message)
