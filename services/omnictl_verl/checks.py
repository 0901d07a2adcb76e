"""Refuses the settings that cannot work, before an engine has loaded a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from omnictl.errors import Error, Reason
from omnictl_verl import BACKEND, OMNI_ROLLOUT

_ENGINE = "actor_rollout_ref.rollout.checkpoint_engine"
_MODULE = f"{_ENGINE}.custom_backend_module=omnictl_verl.standalone"
_SWITCH = f"set {_ENGINE}.backend={BACKEND} and {_MODULE}"


def starts_blank(config: Any) -> bool:
    """Whether the engine starts without usable weights.

    For fp8, verl has the engine take an unquantised checkpoint for a quantised one, which leaves it no scales.
    """
    return "dummy" in config.load_format or config.quantization == "fp8"


def check_rollout(config: Any) -> None:
    backend = config.checkpoint_engine.backend
    if backend not in ("naive", BACKEND):
        message = f"rollout.name={config.name} cannot take weights from the checkpoint engine {backend!r}; {_SWITCH}"
        raise Error(Reason.INVALID_ARGUMENT, message)
    if backend == BACKEND and not config.checkpoint_engine.custom_backend_module:
        raise Error(Reason.INVALID_ARGUMENT, f"verl's workers do not know the backend {BACKEND}; also set {_MODULE}")
    quantisations = (None,) if config.name == OMNI_ROLLOUT else (None, "fp8")
    # verl applies the first two in its own loader, and refuses the third only for the rollouts that it knows.
    refuse(
        config,
        {
            f"rollout.quantization={config.quantization}": config.quantization not in quantisations,
            "rollout.qat": (config.get("qat") or {}).get("enable"),
            "rollout.pipeline_model_parallel_size above 1": config.pipeline_model_parallel_size > 1,
        },
    )


def check_standalone(config: Any, model_config: Any, sends_adapters: bool) -> None:
    """Refuses a standalone rollout that would miss weights.

    One that loads its own and takes none, such as a teacher, needs no backend.
    """
    if config.checkpoint_engine.backend != BACKEND:
        if starts_blank(config):
            raise Error(Reason.INVALID_ARGUMENT, f"no weights would reach this standalone rollout; {_SWITCH}")
        return
    lora = model_config.get("lora", {})
    rank = model_config.get("lora_rank", 0) or lora.get("rank", 0)
    if rank and not lora.get("merge") and not sends_adapters:
        raise Error(
            Reason.UNIMPLEMENTED,
            "verl gives a standalone rollout only the base of a LoRA model; "
            "set actor_rollout_ref.model.lora.merge=true",
        )


def refuse(config: Any, settings: Mapping[str, object]) -> None:
    """Raises for the first of `settings` that is on."""
    for setting, on in settings.items():
        if on:
            raise Error(Reason.UNIMPLEMENTED, f"rollout.name={config.name} does not work with {setting}; leave it out")
