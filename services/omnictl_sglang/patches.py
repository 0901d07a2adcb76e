"""Wraps the engines' functions, and shadows their methods."""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def around(name: str, wrapper: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """From now on, `wrapper(function, arguments)` runs in place of `function(**arguments)`."""
    module, attribute = name.split(":")
    stock = pkgutil.resolve_name(name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, inspect.signature(stock).bind(*args, **kwargs).arguments)

    setattr(sys.modules[module], attribute, wrapped)


def shadow(owner: Any, replacements: dict[str, Any]) -> Callable[[], None]:
    """Sets attributes on one object, and returns a function that undoes that."""
    before = {name: vars(owner)[name] for name in replacements if name in vars(owner)}
    vars(owner).update(replacements)

    def undo() -> None:
        for name in replacements.keys() - before.keys():
            vars(owner).pop(name, None)
        vars(owner).update(before)

    return undo
