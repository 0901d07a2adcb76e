"""Opens the files that a caller names, within the folders that a server may read."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from omnictl.errors import Error, Reason, listing

StrPath = str | os.PathLike[str]

MAX_JSON_BYTES = 100 << 20  # the safetensors format's own limit on a header
_LFS_POINTER = b"version https://git-lfs"


class Disk:
    """Read access under `roots`, or anywhere if there are none. Every fault but a forbidden path gets `reason`."""

    def __init__(self, reason: Reason, roots: Iterable[StrPath] = (), on_engine: bool = False) -> None:
        self.reason = reason
        self.on_engine = on_engine
        self._roots = [_real(os.path.expanduser(root)) for root in roots]

    def fault(self, message: str) -> Error:
        return Error(self.reason, message)

    def listing(self, names: Sequence[str]) -> str:
        """Lists a folder's files for a message, but not on an engine, whose caller may have no right to list them."""
        return f"{len(names)}, which an engine does not list" if self.on_engine and names else listing(names)

    def find(self, given: StrPath) -> Path:
        """Returns the absolute path. Raises unless it exists and may be read."""
        text = os.fspath(given)
        if not text or "\0" in text:
            raise self.fault(f"{text!r} is not a path")
        path = Path(os.path.expanduser(text)).absolute()
        # Checked first, so that a refusal does not tell what exists outside the roots.
        self._allowed(path)
        try:
            path.stat()
        except OSError as error:
            raise self._unreadable(path, error) from None
        return path

    def names(self, folder: Path) -> list[str]:
        """Lists a folder without its hidden files, such as the `._*` that macOS adds to archives."""
        try:
            return sorted(name for name in os.listdir(self._allowed(folder)) if not name.startswith("."))
        except OSError as error:
            raise self._unreadable(folder, error) from None

    def open(self, path: Path) -> int:
        """Opens a regular file, and returns a descriptor that the caller closes."""
        real = self._allowed(path)
        try:
            # Opening a device can have effects of its own. O_NONBLOCK covers a FIFO that is swapped in afterwards.
            if not stat.S_ISREG(real.stat().st_mode):
                raise self.fault(f"{path} is not a regular file")
            fd = os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError as error:
            raise self._unreadable(path, error) from None
        try:
            start = os.pread(fd, len(_LFS_POINTER), 0)
        except OSError as error:
            os.close(fd)
            raise self._unreadable(path, error) from None
        if start == _LFS_POINTER:
            os.close(fd)
            raise self.fault(f"{path} is a git-lfs pointer, not the file itself; run `git lfs pull`")
        return fd

    def read(self, path: Path) -> bytes:
        with open(self.open(path), "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
                raise self.fault(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large for a file of its kind")
            return file.read(MAX_JSON_BYTES)

    def read_json(self, path: Path) -> dict[str, Any]:
        return parse_object(self.read(path), str(path), self.reason)

    def _unreadable(self, path: Path, error: OSError) -> Error:
        if not isinstance(error, FileNotFoundError):
            return self.fault(f"cannot read {path}: {error.strerror}")
        if path.is_symlink() and not self.on_engine:
            return self.fault(f"{path} links to {os.readlink(path)}, which does not exist; download or copy it again")
        return self.fault(f"{path} does not exist" + (" on the engine's disk" if self.on_engine else ""))

    def _allowed(self, path: Path) -> Path:
        """Returns the real path. Raises if that lies outside the roots."""
        real = _real(path)
        link = _real(path.parent) / path.name
        if not self._roots or self._inside(real) or (path.name != ".." and self._inside(link) and _is_blob(link, real)):
            return real
        roots = ", ".join(map(str, self._roots))
        raise Error(
            Reason.PATH_NOT_ALLOWED,
            f"{path} is, or links to something, outside the folders that this server may read ({roots}); "
            "move it there, or start the server with another --root",
        )

    def _inside(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self._roots)


def parse_object(text: str | bytes, what: str, reason: Reason) -> dict[str, Any]:
    """Parses a JSON object in any encoding that JSON allows.

    It keeps the keys' order, and refuses a key with two values.
    """

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise Error(reason, f"{what} gives {key} twice")
            found[key] = value
        return found

    try:
        parsed = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise Error(reason, f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise Error(reason, f"{what} must hold a JSON object, not a {type(parsed).__name__}")
    return parsed


def _real(path: StrPath) -> Path:
    return Path(os.path.realpath(path))


def _is_blob(link: Path, real: Path) -> bool:
    """Whether `link`, in a snapshot of a hub cache, ends among the blobs of its repository or of that cache."""
    return any(
        real.is_relative_to(folder.parent / "blobs") or real.is_relative_to(folder.parent.parent / "blobs")
        for folder in link.parents
        if folder.name == "snapshots" and folder.parent.name.startswith("models--")
    )
