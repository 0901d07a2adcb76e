"""A PEFT LoRA config: which ones engines can serve, and the rank and scale that it gives each module."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from omnictl.errors import Error, Reason
from omnictl.sources.files import parse_object

MERGE = "send base plus adapter with update_weights(model, merge=True)"

_READ_HERE = {
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
    "bias",
    "target_parameters",
}
# These say where the adapter goes, which its tensors also tell, or how it was initialised and trained.
_HARMLESS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("ensure_weight_tying", "target_modules_to_tie", "modules_to_tie", "megatron_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "runtime_config"),
}
_MERGEABLE = {
    "use_dora": "DoRA rescales the base weights",
    "modules_to_save": "these modules are trained whole",
    "trainable_token_indices": "these rows of the embedding are trained whole",
    "lora_bias": "lora_B has a trained bias",
    "use_bdlora": "the factors are block-diagonal",
    "kasa_config": "KaSA changes the base weights",
}
_UNMERGEABLE = {
    "alora_invocation_tokens": "the adapter acts only after these tokens",
    "arrow_config": "Arrow routes each token among adapters",
    "layer_replication": "the adapter adds layers to the model",
    "use_qalora": "QA-LoRA pools the adapter's inputs",
}
#: The bare parameters that can be served: a layer's matrix, and packed experts in the order that transformers has them.
_PARAMETERS = ("weight", "gate_up_proj", "up_proj", "down_proj")
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class Scale(NamedTuple):
    rank: int
    #: The weight's change is `factor * B @ A`.
    factor: float


class Scales:
    """The scale of any module under a config. Building one refuses a config that means more than plain LoRA."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        _check_fields(config)
        self._rslora = config.get("use_rslora") or False
        if self._rslora not in (True, False):
            raise _bad(f"use_rslora must be true or false, not {self._rslora!r}")
        # 8 is PEFT's default for both.
        self._ranks = _patterns(config, "rank_pattern", _rank)
        self._default_rank = _rank("r", config.get("r", 8))
        self._alphas = _patterns(config, "alpha_pattern", _alpha)
        self._default_alpha = _alpha("lora_alpha", config.get("lora_alpha", 8))

        #: The scale of every module, if the config has no patterns.
        self.only = None if self._ranks or self._alphas else self.of("")

    def of(self, module: str) -> Scale:
        rank = next((value for pattern, value in self._ranks if pattern.match(module)), self._default_rank)
        alpha = next((value for pattern, value in self._alphas if pattern.match(module)), self._default_alpha)
        return Scale(int(rank), alpha / (math.sqrt(rank) if self._rslora else rank))


def as_config(config: Any) -> dict[str, Any]:
    """Turns a LoraConfig, a mapping or JSON text into what adapter_config.json would hold."""
    if not isinstance(config, str | bytes):
        if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            raise _bad(f"config must be a LoraConfig, a dict or JSON text, not a {type(config).__name__}")
        try:
            config = json.dumps(config if isinstance(config, Mapping) else config.to_dict(), default=_plain)
        except (TypeError, ValueError) as error:
            raise _bad(f"the adapter's config cannot be written as JSON: {error}") from None
    return parse_object(config, "the adapter's config", Reason.BAD_ADAPTER)


def with_scales(config: dict[str, Any], scales: Mapping[str, Scale], prefix: str = "") -> dict[str, Any]:
    """Returns a config that gives these scales, whether or not the modules get `prefix`: `config` itself, if it does.

    Patterns can stop matching when modules are renamed, and a live layer's scale may have been changed.
    """
    given = Scales(config)
    if given.only and all(_close(given.only, scale) for scale in set(scales.values())):
        return config
    if all(_close(given.of(start + module), scale) for module, scale in scales.items() for start in {"", prefix}):
        return config
    usual = Counter(scales.values()).most_common(1)[0][0]
    unusual = {module for module, scale in scales.items() if scale != usual}
    endings = tuple(f".{module}" for module in unusual)
    # A key also matches every name that ends with it, and the first match wins.
    named = [module for module in scales if module in unusual or (prefix + module).endswith(endings)]
    named.sort(key=len, reverse=True)
    return {
        **config,
        "r": usual.rank,
        "lora_alpha": usual.rank * usual.factor,
        "use_rslora": False,
        "rank_pattern": {re.escape(module): scales[module].rank for module in named},
        "alpha_pattern": {re.escape(module): scales[module].rank * scales[module].factor for module in named},
    }


def targeted_parameters(config: Mapping[str, Any], module: str) -> list[str]:
    """Lists the parameters of `module` that `target_parameters` names, in the order in which PEFT wraps them."""
    targets = tuple(f".{target}" for target in config.get("target_parameters") or ())
    found = [name for name in _PARAMETERS if f".{module}.{name}".endswith(targets)] if targets else []
    return [name for name in found if name != "up_proj" or "gate_up_proj" not in found]  # no module has both


def changes_base(config: Mapping[str, Any]) -> str:
    """Returns the field by which PEFT changed the base weights when it made this adapter, as PiSSA does, or ""."""
    if config.get("kasa_config"):
        return "kasa_config"
    init = config.get("init_lora_weights")
    return "" if (init.lower() if isinstance(init, str) else init) in _PLAIN_INITS else f"init_lora_weights={init!r}"


def _check_fields(config: Mapping[str, Any]) -> None:
    kind = config.get("peft_type") or "LORA"
    if str(kind).upper() != "LORA":
        raise _bad(f"peft_type is {kind!r}, and engines serve only LORA; if PEFT can merge it, {MERGE}")
    bias = config.get("bias") or "none"
    if bias != "none":
        raise _bad(f"bias={bias!r} cannot be served as an adapter: the base's biases are trained; {MERGE}")
    targets = config.get("target_parameters") or []
    if not isinstance(targets, list) or any(str(target).rpartition(".")[2] not in _PARAMETERS for target in targets):
        raise _bad(f"target_parameters={targets!r:.200} must list only weights and packed experts; or {MERGE}")
    for name, value in config.items():
        if not value or name in _READ_HERE or name in _HARMLESS:
            continue
        setting = f"{name}={json.dumps(value)[:200]}"
        if name in _MERGEABLE:
            raise _bad(f"{setting} cannot be served as an adapter: {_MERGEABLE[name]}; {MERGE}")
        if name in _UNMERGEABLE:
            raise _bad(f"{setting} cannot be served: {_UNMERGEABLE[name]}")
        raise _bad(
            f"the adapter's config has {setting}, which is not plain LoRA's and may change its numbers; "
            f"remove the field if it does not, or {MERGE}"
        )
    if cause := changes_base(config):
        raise _bad(
            f"{cause} may have changed the base weights, so the adapter does not fit the engine's; "
            f"convert it with save_pretrained(path_initial_model_for_weight_conversion=...), or {MERGE}"
        )


def _patterns(config: Mapping[str, Any], name: str, check: Any) -> list[tuple[re.Pattern[str], float]]:
    table = config.get(name) or {}
    if not isinstance(table, Mapping):
        raise _bad(f"{name} must map patterns to numbers, not be {table!r}")
    patterns = []
    for key, value in table.items():
        try:
            patterns.append((re.compile(rf"(.*\.)?({key})$"), check(f"{name}[{key!r}]", value)))
        except (re.error, OverflowError, RecursionError) as error:
            raise _bad(f"the key {key!r} of {name} is not a regular expression: {error}") from None
    return patterns


def _rank(name: str, value: Any) -> float:
    if _alpha(name, value) < 1 or value != int(value):
        raise _bad(f"{name} must be a positive whole number, not {value!r}")
    return value


def _alpha(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise _bad(f"{name} must be a finite number, not {value!r}")
    return value


def _close(a: Scale, b: Scale) -> bool:
    return a.rank == b.rank and math.isclose(a.factor, b.factor, rel_tol=1e-12)


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    # OmegaConf's lists, as RL trainers pass them, are only iterable.
    return list(value) if hasattr(value, "__iter__") else str(value)


def _bad(message: str) -> Error:
    return Error(Reason.BAD_ADAPTER, message)
