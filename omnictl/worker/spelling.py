"""The names in a rank's checkpoint, to which it fits the adapters and the files that it reads."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from omnictl import manifest as manifests
from omnictl.plan.plan import Plan
from omnictl.sources.formats import BlockScales, Listing
from omnictl.sources.spelling import Spelling

_known: weakref.WeakKeyDictionary[Plan, dict[str, Spelling]] = weakref.WeakKeyDictionary()


def spelling_in(plan: Plan, component: str) -> Spelling:
    """The spelling of a component's checkpoint, whose shapes are a `Listing`. Any thread may call it."""
    known = _known.setdefault(plan, {})
    prefix = manifests.prefix(component)
    if component not in known:
        shapes: dict[str, Sequence[int]] = {}
        scales: dict[str, BlockScales] = {}
        for model in plan.models:
            own = {name: route.shape for name, route in model.by_name.copy().items()} if model.catalogued else {}
            own |= {alias: own[name] for alias, name in model.aliases.items() if name in own}
            for name, shape in own.items():
                if not (model.prefix + name).startswith(prefix):
                    continue
                inside = (model.prefix + name).removeprefix(prefix)
                shapes[inside] = shape
                if found := model.block_scales(name):
                    scales[inside] = found._replace(name=inside + found.name.removeprefix(name))
        known[component] = Spelling(Listing(shapes, scales))
    return known[component]
