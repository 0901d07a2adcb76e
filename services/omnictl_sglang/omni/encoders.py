"""The Qwen3-Omni thinker's image and audio towers, which sglang-omni runs as stages of their own."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from omnictl.shim import Model, catalog_of
from omnictl.shim.checkpoints import under_prefix
from omnictl.shim.engine import Options
from omnictl.shim.model import Tensors
from omnictl_sglang.omni import compat, stage
from omnictl_sglang.omni.compat import QWEN, IncomingMessage


class Tower(NamedTuple):
    #: The class that holds the tower, and the tower's name there and in the checkpoint.
    holder: str
    name: str


#: The towers, by the factory of their stage.
TOWERS = {
    f"{QWEN}.stages.create_image_encoder_executor": Tower(f"{QWEN}.stages:Qwen3OmniImageEncoder", "visual"),
    f"{QWEN}.stages.create_audio_encoder_executor": Tower(f"{QWEN}.stages:Qwen3OmniAudioEncoder", "audio_tower"),
}


class TowerModel(Model):
    """A transformers module. After loading, sglang-omni flattens one convolution, and may wrap the list of layers."""

    shares_checkpoint = True

    def __init__(self, module: torch.nn.Module, path: str, prefix: str) -> None:
        self.module = module
        self._catalog = under_prefix(catalog_of(path), prefix)

    def catalog(self) -> Mapping[str, torch.Tensor]:
        return self._catalog

    def load(self, tensors: Tensors) -> None:
        live = {
            name.replace("patch_embed.linear.", "patch_embed.proj.").replace("layers.layers.", "layers."): tensor
            for name, tensor in self.module.state_dict().items()
        }
        for name, tensor in tensors:
            if name in live:
                live[name].view(self._catalog[name].shape).copy_(tensor)

    def finish(self, version: int, options: Options) -> None:
        stage.clear_output_caches()


class TowerRank(stage.Rank):
    """A tower's stage. Its scheduler has no admin queue, so a message goes through the inbox, behind the requests."""

    def __init__(self, scheduler: Any, spec: Any, name: str, module: torch.nn.Module) -> None:
        super().__init__(scheduler, spec)
        self._component, self._module = f"thinker.{name}", module
        self._next_message = scheduler.next_message
        scheduler.admin, scheduler.next_message = self._admin, self._next_request

    def _admin(self, action: str, payload: Mapping[str, Any]) -> dict[str, Any]:
        if action != compat.NAME:
            return {"message": "stage does not support admin operations", "skipped": True, "unsupported": True}
        reply: Future[dict[str, Any]] = Future()
        self._scheduler.inbox.put(IncomingMessage(request_id="", type=compat.NAME, data=(payload, reply)))
        return reply.result()

    def _next_request(self) -> Any:
        while (message := self._next_message()).type == compat.NAME:
            payload, reply = message.data
            reply.set_result(self.answer(payload))
        return message

    def _models(self, component: str) -> Mapping[str, Model]:
        path = self._spec.factory_arg_defaults["model_path"]
        return {self._component: TowerModel(self._module, path, f"{self._component}.")}


def construct(tower: Tower, spec: Any, build: Callable[[], Any]) -> Any:
    """Builds a tower's scheduler with `build`, and puts a `TowerRank` into it."""
    holder = pkgutil.resolve_name(tower.holder)
    stage.track(holder)
    earlier = stage.built(holder)
    scheduler = build()
    (ours,) = (instance for instance in stage.built(holder) if instance not in earlier)
    TowerRank(scheduler, spec, tower.name, getattr(ours, tower.name))
    return scheduler
