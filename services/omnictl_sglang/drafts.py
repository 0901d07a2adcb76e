"""Which updates reach the draft models of speculative decoding."""

from __future__ import annotations

from collections.abc import Sequence

from omnictl_sglang.model import RunnerModel


def components(target: RunnerModel, drafts: Sequence[RunnerModel]) -> dict[str, list[RunnerModel]]:
    """A draft follows its target if the target's checkpoint has all of its tensors: MTP layers, or a quantised copy.

    Any other is a model of its own, whose tensors may have the target's names and other shapes. What it shares with
    the target, such as EAGLE's embedding and head, changes with the target's.
    """
    return {"": [target, *(draft for draft in drafts if _is_part_of(draft, target))]}


def _is_part_of(draft: RunnerModel, target: RunnerModel) -> bool:
    if draft.runner.model_config.model_path == target.runner.model_config.model_path:
        return True
    part, whole = draft.catalog(), target.catalog() or {}
    return bool(part) and all(name in whole and whole[name].shape == one.shape for name, one in (part or {}).items())
