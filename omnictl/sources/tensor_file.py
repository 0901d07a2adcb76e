"""One file of tensors: safetensors, or torch's own format.

Files are read with pread and never mapped, as the safetensors library would: touching the mapping of a file that
someone has truncated kills the process.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from omnictl.errors import Error, Reason, listing
from omnictl.sources.files import MAX_JSON_BYTES, Disk, parse_object
from omnictl.tensors.boxes import Box, Shape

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

#: How much is read at a time where only some columns of each row are wanted.
_BAND_BYTES = 1 << 20


class Entry(NamedTuple):
    """Where a tensor lies in a file."""

    dtype: torch.dtype
    shape: Shape
    #: From the start of the file.
    offset: int
    nbytes: int


class TensorFile:
    """An open file. It goes on reading the same bytes if its path is deleted or given to another file."""

    def __init__(self, disk: Disk, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, Any] = {}
        self._disk = disk
        self._file = open(disk.open(path), "rb")  # noqa: SIM115
        self.status = os.fstat(self._file.fileno())
        self.size = self.status.st_size

    def tensor(self, name: str, buffer: torch.Tensor | None = None) -> torch.Tensor:
        """Reads a whole tensor, into the start of `buffer` or into memory of its own."""
        dtype, shape, offset, nbytes = self.entries[name]
        if not nbytes:
            return torch.empty(shape, dtype=dtype, device="cpu")
        data = torch.empty(nbytes, dtype=torch.uint8, device="cpu") if buffer is None else buffer[:nbytes]
        self._read(data.numpy(), offset)
        return data.view(dtype).view(shape)

    def check_unchanged(self) -> None:
        """Raises if the file has been written to since it was opened."""
        if stamp(os.fstat(self._file.fileno())) != stamp(self.status):
            raise self._changed()

    def check_current(self) -> None:
        """Raises if the file has been written to, or if another file has taken its path."""
        self.check_unchanged()
        try:
            current = os.path.samestat(os.stat(self.path), self.status)
        except OSError:  # trainers delete their old checkpoints
            return
        if not current:
            raise self._changed()

    def close(self) -> None:
        self._file.close()

    def _read(self, into: np.ndarray, offset: int) -> None:
        rest = into.reshape(-1).data
        while rest:
            try:
                count = os.preadv(self._file.fileno(), [rest], offset)
            except OSError as error:
                raise self._disk.fault(f"cannot read {self.path}: {error.strerror}") from None
            if not count:
                raise self._changed()
            rest, offset = rest[count:], offset + count

    def _changed(self) -> Error:
        return Error(
            Reason.SOURCE_CHANGED,
            f"{self.path} was overwritten while it was being read; wait until it is saved, then send it again",
        )


class SafetensorsFile(TensorFile):
    """A safetensors file whose header has been checked against its size."""

    def __init__(self, disk: Disk, path: Path) -> None:
        super().__init__(disk, path)
        try:
            header, start = self._read_header()
            metadata = header.pop("__metadata__", None)
            self.metadata = metadata if isinstance(metadata, dict) else {}
            entries = {name: self._entry(name, fields, start) for name, fields in header.items()}
            self.entries = dict(sorted(entries.items(), key=lambda item: (item[1].offset, item[1].nbytes)))
            self._check_coverage(start)
        except BaseException:
            with contextlib.closing(self):
                self.check_unchanged()  # a file that is being overwritten is not corrupt
            raise

    def read_box(self, name: str, box: Box, into: np.ndarray) -> None:
        """Reads a box of a tensor, row-major, into as many bytes."""
        dtype, shape, offset, _ = self.entries[name]
        if box.size:
            in_bytes = Box((*box.origin, 0), (*box.extent, dtype.itemsize))
            self._read_box(offset, (*shape, dtype.itemsize), in_bytes, into.reshape(in_bytes.extent))

    def _read_box(self, offset: int, shape: Shape, box: Box, into: np.ndarray) -> None:
        row_bytes, inner = math.prod(shape[1:]), Box(box.origin[1:], box.extent[1:])
        offset += box.origin[0] * row_bytes
        if inner.extent == shape[1:]:
            self._read(into, offset)
        elif row_bytes > _BAND_BYTES or len(into) == 1:
            for row in range(len(into)):
                self._read_box(offset + row * row_bytes, shape[1:], inner, into[row])
        else:
            band = np.empty((min(_BAND_BYTES // row_bytes, len(into)), *shape[1:]), np.uint8)
            for row in range(0, len(into), len(band)):
                rows = band[: len(into) - row]
                self._read(rows, offset + row * row_bytes)
                into[row : row + len(rows)] = rows[(slice(None), *inner.slices())]

    def _read_header(self) -> tuple[dict[str, Any], int]:
        head = os.pread(self._file.fileno(), 9, 0)
        if len(head) < 9:
            raise self._cut_short(9)
        length = int.from_bytes(head[:8], "little")
        if length > MAX_JSON_BYTES or head[8:] != b"{":
            raise self._disk.fault(f"{self.path} is not a safetensors file{_what_else(head)}")
        if 8 + length > self.size:
            raise self._cut_short(8 + length)
        text = os.pread(self._file.fileno(), length, 8)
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
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes != end - begin:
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


class PickledFile(TensorFile):
    """A file that `torch.save` wrote. Only torch's weights-only loader reads it, and only on the client."""

    def __init__(self, disk: Disk, path: Path) -> None:
        if disk.on_engine:
            raise disk.fault(
                f"{path} is a pickle, and engines read only safetensors; "
                "send it from the client (without --on-engine or OnEngine), or save it as safetensors"
            )
        super().__init__(disk, path)
        self._loaded: dict[str, torch.Tensor] = {}
        try:
            self.entries = {name: _placed(tensor) for name, tensor in self._load("meta").items()}
        except BaseException:
            self.close()
            raise

    def tensor(self, name: str, buffer: torch.Tensor | None = None) -> torch.Tensor:
        if self.entries[name].offset:
            return super().tensor(name, buffer)
        if name not in self._loaded:
            self._loaded = {key: tensor for key, tensor in self._load("cpu").items() if not self.entries[key].offset}
        return self._loaded.pop(name)

    def _load(self, device: str) -> dict[str, torch.Tensor]:
        self._file.seek(0)
        try:
            loaded = torch.load(self._file, map_location=device, weights_only=True, mmap=False)
        except Exception as error:  # a damaged pickle raises nearly anything
            self.check_unchanged()
            raise self._disk.fault(
                f"torch's weights-only loader cannot read {self.path} ({type(error).__name__}): "
                "it is truncated or corrupt, or it holds objects other than tensors"
            ) from error
        for key in ("state_dict", "model_state_dict", "model", "module"):
            if isinstance(loaded, Mapping) and isinstance(loaded.get(key), Mapping):
                loaded = loaded[key]
        if not isinstance(loaded, Mapping):
            raise self._disk.fault(f"{self.path} holds a {type(loaded).__name__}, not tensors by name")
        others = [
            str(name)
            for name, value in loaded.items()
            if not (isinstance(name, str) and isinstance(value, torch.Tensor))
        ]
        if others:
            raise self._disk.fault(f"{self.path} is not a model's weights: these are not tensors: {listing(others)}")
        for name, tensor in loaded.items():
            if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided:
                raise self._disk.fault(
                    f"{name} in {self.path} is sharded, sparse or quantised, and not a whole, dense tensor; "
                    "export the model as a Hugging Face checkpoint"
                )
        return dict(loaded)


def open_tensors(disk: Disk, path: Path) -> TensorFile:
    return PickledFile(disk, path) if path.suffix in _PICKLE_SUFFIXES else SafetensorsFile(disk, path)


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Returns what differs once a file has been overwritten or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _placed(meta: torch.Tensor) -> Entry:
    """Locates a pickled tensor.

    The offset is 0 where torch must read the tensor: it is strided, or the loader does not tell where it lies.
    """
    start = getattr(meta.untyped_storage(), "_checkpoint_offset", None) if meta.is_contiguous() else None
    offset = start + meta.storage_offset() * meta.element_size() if start else 0
    return Entry(meta.dtype, tuple(meta.shape), offset, meta.nbytes)


def _what_else(head: bytes) -> str:
    """Guesses from its first bytes what a file is that is no safetensors file, for the end of a message."""
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        return ": it is an archive or was written by torch.save; unpack it, or name it *.bin"
    if head.startswith(b"GGUF"):
        return ": it is GGUF; send the Hugging Face checkpoint that it was made from"
    if head.lstrip().startswith(b"<"):
        return ": it looks like a web page, saved by a failed download"
    return ""
