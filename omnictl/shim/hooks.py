"""The start-up check for what a shim needs from its engine beyond the public API."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from collections.abc import Iterable

from omnictl.errors import Error, Reason, listing


@dataclasses.dataclass(frozen=True)
class Supported:
    """An engine's name for people, the package that it installs, and the versions that a shim was written for."""

    engine: str
    package: str
    versions: str

    def require(self, names: Iterable[str]) -> None:
        """Refuses an engine that lacks any of `names`, each as "module:attribute.attribute"."""
        missing = []
        for name in names:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as cause:
                missing.append(f"{name} ({cause})" if isinstance(cause, ImportError) else name)
        if missing:
            raise self.lacking(listing(missing))

    def lacking(self, what: str) -> Error:
        wanted = f"omnictl supports {self.engine} {self.versions}"
        try:
            found = getattr(importlib.import_module(self.package), "__version__", "of unknown version")
        except ImportError as cause:
            return Error(Reason.UNIMPLEMENTED, f"{self.engine} cannot be imported ({cause}); {wanted}, so install that")
        return Error(Reason.UNIMPLEMENTED, f"{self.engine} {found} lacks {what}; {wanted}, so install that")
