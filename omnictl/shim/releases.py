"""Checks at start-up that an engine has every name that its shim needs, and imports those names for the shim."""

from __future__ import annotations

import dataclasses
import importlib
import logging
import pkgutil
import re
from collections.abc import Iterable
from typing import Any

from omnictl.errors import Error, Reason, listing

_log = logging.getLogger("omnictl")


@dataclasses.dataclass(frozen=True)
class Supported:
    """An engine's name for people, the package that it installs, and the releases that a shim was tested with."""

    engine: str
    package: str
    oldest: str
    newest: str

    @property
    def versions(self) -> str:
        return self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"

    def admit(self, names: Iterable[str]) -> None:
        """Like `require`, for the front end. It warns of a release that is newer than the tested ones."""
        self.require(names)
        installed, newest = self.installed(), _numbers(self.newest)
        if _numbers(installed)[: len(newest)] > newest:
            _log.warning(
                "omnictl was tested with %s %s. %s has all that omnictl looks for, so it goes on",
                self.engine,
                self.versions,
                installed,
            )

    def require(self, names: Iterable[str]) -> None:
        """Refuses an engine that lacks any of `names`, each as "module:attribute.attribute"."""
        if absent := missing(names):
            raise self.lacking(listing(absent))

    def lacking(self, what: str) -> Error:
        wanted = f"omnictl supports {self.engine} {self.versions}, so install that"
        try:
            return Error(Reason.UNIMPLEMENTED, f"{self.engine} {self.installed()} lacks {what}; {wanted}")
        except ImportError as cause:
            return Error(Reason.UNIMPLEMENTED, f"{self.engine} cannot be imported ({cause}); {wanted}")

    def installed(self) -> str:
        return getattr(importlib.import_module(self.package), "__version__", "of unknown version")


def missing(names: Iterable[str]) -> list[str]:
    """Those of `names` that cannot be imported."""
    absent = []
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as cause:
            absent.append(f"{name} ({cause})" if isinstance(cause, ImportError) else name)
    return absent


def exported(word: str, names: Iterable[str]) -> Any:
    """For a module's `__getattr__`: imports the one of `names` that is "module:word", or "package.word:"."""
    for name in names:
        if name.endswith((f":{word}", f".{word}:")):
            return pkgutil.resolve_name(name)
    raise AttributeError(word)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
