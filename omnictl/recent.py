"""The bounded cache for what `functools.lru_cache` does not fit."""

from __future__ import annotations

import collections
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Recent(collections.OrderedDict[_Key, _Value]):
    """A dict that keeps the `limit` keys that were assigned last, oldest first. Reading a key does not renew it."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def __setitem__(self, key: _Key, value: _Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._limit:
            self.popitem(last=False)
