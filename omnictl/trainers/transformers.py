"""Keeps engines in step with transformers' `Trainer` and its subclasses, such as TRL's."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from omnictl.client.fleet import Fleet, connect
from omnictl.deadline import DEFAULT_SECONDS
from omnictl.errors import Error, Reason

__all__ = ["SyncCallback"]


class SyncCallback(TrainerCallback):
    """Sends the model to the replicas at `addresses` when training begins, and after each optimizer step.

    With `lora`, a PEFT model's adapter is sent under that name, and its base only once, or with `base=False` never.
    Without, a PEFT model is sent merged. Give the callback to the trainer on every rank.
    """

    def __init__(
        self,
        *addresses: str,
        lora: str | None = None,
        base: bool = True,
        in_flight: str = "drain",
        timeout: float = DEFAULT_SECONDS,
    ) -> None:
        if lora is None and not base:
            raise Error(Reason.INVALID_ARGUMENT, "base=False would send nothing; name the adapter with `lora`")
        self._addresses = addresses
        self._timeout = timeout
        self._lora = lora
        self._base = base
        self._in_flight = in_flight
        self._fleet: Fleet | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = kwargs["model"]
        if self._lora is not None and not _has_adapter(model):
            cause = f"lora={self._lora!r} needs a PEFT model"
            raise Error(Reason.INVALID_ARGUMENT, f"{cause}; leave it out to send full weights")
        self._close()  # an earlier run may have raised
        group = dist.group.WORLD if dist.is_initialized() else None
        self._fleet = connect(*self._addresses, process_group=group, timeout=self._timeout)
        self._fleet.wait_ready(serving=False)
        if self._lora is not None and self._base:
            self._fleet.update_weights(model, merge=False, in_flight=self._in_flight)
        self._send(model)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._send(kwargs["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            if args.load_best_model_at_end:
                self._send(kwargs["model"])
        finally:
            self._close()

    def _send(self, model: Any) -> None:
        if self._fleet is None:
            return
        if self._lora is None:
            self._fleet.update_weights(model, merge=_has_adapter(model), in_flight=self._in_flight)
        else:
            self._fleet.add_lora(self._lora, model, in_flight=self._in_flight)

    def _close(self) -> None:
        fleet, self._fleet = self._fleet, None
        if fleet is not None:
            fleet.close()


def _has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))
