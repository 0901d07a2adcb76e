"""Which updates reach the draft models of speculative decoding."""

from __future__ import annotations

from collections.abc import Sequence

from omnictl_sglang.model import RunnerModel


def components(target: RunnerModel, drafts: Sequence[RunnerModel]) -> dict[str, list[RunnerModel]]:
    """The models by component.

    A draft follows its target if the target's checkpoint has all of its tensors: MTP layers, or a quantised copy.

    Any other is the component "draft", whose tensors may have the target's names and other shapes. Without safetensors
    files nothing says which tensors it needs, so it keeps those that it has.
    """
    models = {"": [target]}
    for draft in drafts:
        if _is_part_of(draft, target):
            models[""].append(draft)
        elif draft.catalog():
            draft.borrows_from(target)
            models.setdefault("draft", []).append(draft)
    return models


def _is_part_of(draft: RunnerModel, target: RunnerModel) -> bool:
    if draft.runner.model_config.model_path == target.runner.model_config.model_path:
        return True
    part, whole = draft.catalog() or {}, target.catalog() or {}
    return bool(part) and all(name in whole and whole[name].shape == tensor.shape for name, tensor in part.items())
