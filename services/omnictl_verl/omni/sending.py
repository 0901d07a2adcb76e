"""verl-omni trains one component of a pipeline, and puts its name before each tensor's."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

import omnictl
from omnictl_verl.sending import Endpoint

#: PEFT may have put its own prefix before the component's name.
_PEFT_PREFIX = "base_model.model."


@dataclasses.dataclass(frozen=True)
class Pipeline(Endpoint):
    """A replica that serves a pipeline. With a `peft_config`, what it is sent next is the adapter `adapter`."""

    #: Empty if the engine has only one model, whose own names then begin as the trainer's do.
    component: str = ""
    adapter: str = ""
    peft_config: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    takes_shards = False

    def send(
        self, fleet: omnictl.Fleet, pairs: Iterable[tuple[str, torch.Tensor]], budget: int, partial: bool = False
    ) -> None:
        prefix = f"{self.component}."
        named = ((name.removeprefix(_PEFT_PREFIX + prefix).removeprefix(prefix), tensor) for name, tensor in pairs)
        if self.peft_config:
            fleet.add_lora(self.adapter, dict(named), config=self.peft_config, component=self.component)
        else:
            fleet.update_weights(named, component=self.component, partial=partial, max_staging_bytes=budget)
