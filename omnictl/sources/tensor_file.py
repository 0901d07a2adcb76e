"""One file of tensors: safetensors, or torch's own format.

The safetensors library opens by name and tells no offsets. Workers borrow our descriptor and read by offset.
"""

from __future__ import annotations

import functools
import math
import mmap
import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from omnictl.errors import Error, Reason, listing
from omnictl.sources.files import MAX_JSON_BYTES, Disk, parse_object

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

_DTYPE_NAMES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPES = {label: getattr(torch, name) for label, name in _DTYPE_NAMES.items() if hasattr(torch, name)}

# Without it Linux refuses a private mapping that is larger than its memory. Python names it only from 3.13.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: From the start of the file.
    offset: int
    nbytes: int


class OpenFile:
    def __init__(self, disk: Disk, path: Path) -> None:
        self.path = path
        self._disk = disk
        self._file = open(disk.open(path), "rb")  # noqa: SIM115
        self.fd = self._file.fileno()
        self._stamp = _stamp(self.fd)
        self.size = self._stamp[0]

    def check_unchanged(self) -> None:
        """A file that was renamed, replaced or deleted is unchanged: the descriptor still reads the old one."""
        if _stamp(self._file.fileno()) != self._stamp:
            raise Error(
                Reason.SOURCE_CHANGED,
                f"{self.path} was written to while it was being read; wait until it is saved, then send it again",
            )

    def close(self) -> None:
        self._file.close()


class SafetensorsFile(OpenFile):
    """Its header has been checked against its size."""

    def __init__(self, disk: Disk, path: Path) -> None:
        super().__init__(disk, path)
        try:
            header, start = self._read_header()
            metadata = header.pop("__metadata__", None)
            self.metadata: dict[str, Any] = metadata if isinstance(metadata, dict) else {}
            entries = {name: self._entry(name, fields, start) for name, fields in header.items()}
            self.entries = dict(sorted(entries.items(), key=lambda item: (item[1].offset, item[1].nbytes)))
            self._check_coverage(start)
        except BaseException:
            self.close()
            raise

    def tensors(self) -> dict[str, torch.Tensor]:
        """Views of a private mapping, which lasts as long as any of them does."""
        try:
            mapping = mmap.mmap(self.fd, self.size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except (OSError, ValueError) as error:
            raise self._disk.fault(f"cannot map {self.path}: {error}") from None
        whole = {
            dtype: torch.frombuffer(mapping, dtype=dtype, count=self.size // dtype.itemsize)
            for dtype in {torch.uint8, *(entry.dtype for entry in self.entries.values())}
        }
        tensors = {}
        for name, (dtype, shape, offset, nbytes) in self.entries.items():
            if not nbytes:
                tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
            elif offset % dtype.itemsize:
                tensors[name] = whole[torch.uint8][offset : offset + nbytes].clone().view(dtype).view(shape)
            else:
                tensors[name] = whole[dtype].as_strided(shape, _strides(shape), offset // dtype.itemsize)
        return tensors

    def copies(self) -> dict[str, torch.Tensor]:
        """Tensors in memory of their own, which a later write to the file cannot reach."""
        tensors = {}
        for name, (dtype, shape, offset, nbytes) in self.entries.items():
            data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            rest = data.numpy().data
            while rest and (count := os.preadv(self.fd, [rest], offset + nbytes - len(rest))):
                rest = rest[count:]
            tensors[name] = data.view(dtype).view(shape) if nbytes else data.new_empty(shape, dtype=dtype)
        self.check_unchanged()
        return tensors

    def _read_header(self) -> tuple[dict[str, Any], int]:
        head = os.pread(self.fd, 9, 0)
        if len(head) < 9:
            raise self._cut_short(9)
        length = int.from_bytes(head[:8], "little")
        if length > MAX_JSON_BYTES or head[8:] != b"{":
            raise self._disk.fault(f"{self.path} is not a safetensors file{_what_else(head)}")
        if 8 + length > self.size:
            raise self._cut_short(8 + length)
        text = os.pread(self.fd, length, 8)
        return parse_object(text, f"the header of {self.path}", self._disk.reason), 8 + length

    def _entry(self, name: str, fields: Any, start: int) -> Entry:
        try:
            label, shape, (begin, end) = fields["dtype"], tuple(fields["shape"]), fields["data_offsets"]
            sound = all(type(number) is int and 0 <= number < 1 << 62 for number in (*shape, begin, end))
            dtype = _DTYPES.get(label)
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound or len(shape) > 64 or math.prod(filter(None, shape)) >> 60:
            raise self._disk.fault(f"the header of {self.path} has no valid dtype, shape and offsets for {name}")
        if dtype is None:
            raise self._disk.fault(f"{name} in {self.path} is of type {label}, which cannot be read")
        if (nbytes := math.prod(shape) * dtype.itemsize) != end - begin:
            raise self._disk.fault(
                f"the header of {self.path} gives {name} {end - begin} bytes, but {label}{list(shape)} takes {nbytes}"
            )
        return Entry(dtype, shape, start + begin, nbytes)

    def _check_coverage(self, position: int) -> None:
        for name, entry in self.entries.items():
            if entry.offset != position:
                fault = "overlaps the tensor before it" if entry.offset < position else "comes after a gap"
                raise self._disk.fault(f"{self.path} is corrupt: {name} {fault}")
            position += entry.nbytes
        if position > self.size:
            raise self._cut_short(position)
        if position < self.size:
            raise self._disk.fault(f"{self.path} is corrupt: {self.size - position} bytes follow its last tensor")

    def _cut_short(self, needed: int) -> Error:
        return self._disk.fault(
            f"{self.path} is truncated: it has {self.size} bytes and needs at least {needed}; "
            "it is still being written, or a copy or download was cut short"
        )


class PickledFile(OpenFile):
    """What `torch.save` wrote. Only torch's weights-only loader reads it, and only on the client."""

    def __init__(self, disk: Disk, path: Path) -> None:
        if disk.on_engine:
            raise disk.fault(
                f"{path} is a pickle, and engines read only safetensors; "
                "send it from the client (without --on-engine or OnEngine), or save it as safetensors"
            )
        super().__init__(disk, path)

    def tensors(self) -> dict[str, torch.Tensor]:
        # torch maps only its zip format, and only by name.
        return self._load(self.path, mmap=True) if zipfile.is_zipfile(self._file) else self.copies()

    def copies(self) -> dict[str, torch.Tensor]:
        self._file.seek(0)
        return self._load(self._file, mmap=False)

    def _load(self, file: Any, mmap: bool) -> dict[str, torch.Tensor]:
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
        except Exception as error:  # a damaged pickle raises nearly anything
            raise self._disk.fault(
                f"torch's weights-only loader cannot read {self.path} ({type(error).__name__}): "
                "it is truncated or corrupt, or it holds objects other than tensors"
            ) from error
        for key in ("state_dict", "model_state_dict", "model", "module"):
            if isinstance(loaded, Mapping) and isinstance(loaded.get(key), Mapping):
                loaded = loaded[key]
        if not isinstance(loaded, Mapping):
            raise self._disk.fault(f"{self.path} holds a {type(loaded).__name__}, not tensors by name")
        if others := [str(k) for k, v in loaded.items() if not (isinstance(k, str) and isinstance(v, torch.Tensor))]:
            raise self._disk.fault(f"{self.path} is not a model's weights: these are not tensors: {listing(others)}")
        return dict(loaded)


def open_tensors(disk: Disk, path: Path) -> SafetensorsFile | PickledFile:
    return PickledFile(disk, path) if path.suffix in _PICKLE_SUFFIXES else SafetensorsFile(disk, path)


def _stamp(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _what_else(head: bytes) -> str:
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        return ": it is an archive or was written by torch.save; unpack it, or name it *.bin"
    if head.startswith(b"GGUF"):
        return ": it is GGUF; send the Hugging Face checkpoint that it was made from"
    if head.lstrip().startswith(b"<"):
        return ": it looks like a web page, saved by a failed download"
    return ""
