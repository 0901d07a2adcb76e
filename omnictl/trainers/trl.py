"""Puts omnictl's transfer in the place of TRL's own, for `use_vllm=True` and for `AsyncGRPOTrainer`."""

from __future__ import annotations

import functools
import time
from typing import Any

import torch.distributed as dist

from omnictl.client.fleet import Fleet, connect
from omnictl.deadline import DEFAULT_SECONDS
from omnictl.errors import Error, Reason

__all__ = ["use_omnictl"]


def use_omnictl(*addresses: str, timeout: float = DEFAULT_SECONDS) -> None:
    """Makes TRL send its weights through omnictl.

    Call this on every rank, before the trainer is made. TRL goes on generating through vLLM's HTTP server.
    """
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.vllm_generation import VLLMGeneration
    from trl.generation.weight_transfer import WeightTransferClient
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer

    @functools.cache
    def fleet() -> Fleet:
        return connect(*addresses, process_group=dist.group.WORLD if dist.is_initialized() else None, timeout=timeout)

    def send(model: Any, in_flight: str) -> None:
        fleet().update_weights(model, merge=bool(getattr(model, "peft_config", None)), in_flight=in_flight)

    def sync_weights(generation: Any) -> None:
        if generation.mode != "server":
            raise Error(Reason.UNIMPLEMENTED, 'omnictl updates a vLLM server; set vllm_mode="server"')
        send(generation.model, "drain")

    def sync_while_generating(trainer: Any, started: float) -> tuple[float, float, float]:
        """Returns when the pause, the barrier and the transfer ended. TRL's rollouts go on across an update."""
        send(trainer.accelerator.unwrap_model(trainer.model), "keep")
        if trainer.accelerator.is_main_process:
            trainer.model_version += 1
            if trainer.rollout_worker:
                trainer.rollout_worker.update_model_version(trainer.model_version)
        return started, started, time.time()

    _replace(VLLMClient, "init_communicator", _nothing)
    _replace(VLLMGeneration, "sync_weights", sync_weights)
    _replace(WeightTransferClient, "init_weight_transfer", lambda client: client.vllm.wait_for_server_ready())
    _replace(AsyncGRPOTrainer, "_sync_weight_merged", sync_while_generating)


def _nothing(*_args: object, **_kwargs: object) -> None:
    pass


def _replace(kind: type, name: str, method: object) -> None:
    if not hasattr(kind, name):
        raise Error(Reason.UNIMPLEMENTED, f"this TRL has no {kind.__name__}.{name}; install trl 1.20")
    setattr(kind, name, method)
