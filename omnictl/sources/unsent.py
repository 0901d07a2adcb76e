"""An adapter's tensors among a model's. They are not sent, so they must be shown to change nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from omnictl.errors import Error, Reason, listing
from omnictl.shard import Shard, shards_in
from omnictl.sources.layout import local_part
from omnictl.tensors.inspect import digestible, digests_of

_HALF = re.compile(
    r"(.*?)(?:lora_(A|B|up|down)(\..+)?\.weight|lora_embedding_([AB])(\..+)?|lora\.(up|down)(\..+)?\.weight)"
)
_BIAS = re.compile(r".*lora_B(?:\..+)?\.bias")
_COPY = re.compile(r"(?<![^.])(?:modules_to_save\.[^.]+|original_module)\.")

WAY_OUT = (
    "send the PEFT model itself with merge=True for base plus adapter, pass merge=False for the base alone, "
    "or send the adapter with add_lora"
)


class UnsentAdapter:
    """Refuses an adapter that is trained.

    It takes the tensors in any order and keeps none, since a generator may refill its buffer.
    """

    def __init__(self, way_out: str = WAY_OUT) -> None:
        self._way_out = way_out
        #: By pair: the name of a half that is not zero, or None once a half is zero.
        self._halves: dict[tuple[str, str], str | None] = {}
        #: The digests of the modules that PEFT trains whole, and of their originals.
        self._copies: dict[str, dict[str, int]] = {}

    def add(self, name: str, value: Any) -> None:
        """Takes an adapter's tensor, or the original of a trained copy, under the source's own name."""
        if shards := shards_in(value):
            return self._add_shards(name, shards)
        tensor = local_part(value)
        if not isinstance(tensor, torch.Tensor) or not digestible(tensor):
            raise self._trained([name])
        if _COPY.search(name):
            digests = self._copies.setdefault(_COPY.sub("", name), {})
            digests[name] = int(digests_of([tensor])[0])
            if len(set(digests.values())) > 1:
                raise self._trained([key for key in digests if "modules_to_save" in key])
        elif match := _HALF.fullmatch(name):
            pair = match[1], match[3] or match[5] or match[7] or ""
            if is_zero(tensor):
                self._halves[pair] = None
            elif self._halves.setdefault(pair, name) not in (None, name):
                raise self._trained([name])
        elif not (_BIAS.fullmatch(name) and is_zero(tensor)):
            raise self._trained([name])

    def finish(self) -> None:
        """Refuses what has had nothing to cancel it: half a pair, or a trained copy without its original."""
        alone = [name for name in self._halves.values() if name]
        for digests in self._copies.values():
            if all("modules_to_save" in name for name in digests):
                alone += digests
        if alone:
            raise self._trained(alone)

    def _add_shards(self, name: str, shards: Sequence[Shard]) -> None:
        """Checks a sharded half. No rank sees a whole pair, so the half that starts at zero must still be zero."""
        match = _HALF.fullmatch(name)
        starts_random = match and (match[2] in ("A", "down") or match[4] == "B" or match[6] == "down")
        if not (starts_random or all(is_zero(shard.tensor) for shard in shards)):
            raise self._trained([name])

    def _trained(self, names: list[str]) -> Error:
        return Error(
            Reason.INVALID_ARGUMENT,
            f"the source holds a trained adapter ({listing(names, 3)}), which would be left out; {self._way_out}",
        )


def is_zero(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and not tensor.detach().bool().any()
