"""The names in a rank's checkpoint, to which it fits the adapters and the files that it reads."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from omnictl import manifest as manifests
from omnictl.plan.plan import Plan
from omnictl.sources.spelling import Spelling

_known: weakref.WeakKeyDictionary[Plan, dict[str, Spelling]] = weakref.WeakKeyDictionary()


def spelling_in(plan: Plan, component: str) -> Spelling:
    """Any thread may call it."""
    known, prefix = _known.setdefault(plan, {}), manifests.prefix(component)
    if component not in known:
        shapes: dict[str, Sequence[int]] = {}
        for model in plan.models:
            own = {name: route.shape for name, route in model.by_name.copy().items()} if model.catalogued else {}
            own |= {alias: own[name] for alias, name in model.aliases.items() if name in own}
            shapes |= {model.prefix + name: shape for name, shape in own.items()}
        inside = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
        known[component] = Spelling(inside)
    return known[component]
