"""The bytes that callers have uploaded, in a worker's host memory until an update takes them."""

from __future__ import annotations

import dataclasses
import threading

import numpy as np
import torch

from omnictl import upload
from omnictl.errors import Error, Reason
from omnictl.internal.v1.upload_pb2 import PutChunkRequest
from omnictl.transport import host_memory

_MOST_UPLOADS = 256


@dataclasses.dataclass
class _Upload:
    memory: torch.Tensor
    expiry: threading.Timer
    received: int = 0


class Uploads:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._uploads: dict[str, _Upload] = {}

    def put(self, chunk: PutChunkRequest) -> None:
        if chunk.abandon:
            self._drop(chunk.upload_id)
            return
        with self._lock:
            if chunk.offset == 0 and chunk.upload_id not in self._uploads:
                self._begin(chunk)
            entry = self._uploads.get(chunk.upload_id)
            data = np.frombuffer(chunk.data, np.uint8)
            if entry is None or chunk.offset != entry.received or chunk.offset + len(data) > len(entry.memory):
                raise _unknown(chunk.upload_id)
            entry.memory.numpy()[chunk.offset : chunk.offset + len(data)] = data
            entry.received += len(data)

    def take(self, upload_id: str) -> torch.Tensor:
        entry = self._drop(upload_id)
        if entry is None or entry.received < len(entry.memory):
            raise _unknown(upload_id)
        return entry.memory

    def close(self) -> None:
        for upload_id in list(self._uploads):
            self._drop(upload_id)

    def _begin(self, chunk: PutChunkRequest) -> None:
        total = chunk.size + sum(len(entry.memory) for entry in self._uploads.values())
        if total > upload.MOST_BYTES:
            raise upload.over_the_limit(total)
        if len(self._uploads) >= _MOST_UPLOADS:
            raise Error(Reason.LIMIT_EXCEEDED, f"{_MOST_UPLOADS} uploads wait for their updates already; send those")
        # An upload's pages are taken only as its chunks come.
        awaited = total - sum(entry.received for entry in self._uploads.values())
        require_room(awaited * max(chunk.copies, 1))
        expiry = threading.Timer(upload.KEPT_SECONDS, self._drop, [chunk.upload_id])
        expiry.daemon = True
        self._uploads[chunk.upload_id] = _Upload(torch.empty(chunk.size, dtype=torch.uint8, device="cpu"), expiry)
        expiry.start()

    def _drop(self, upload_id: str) -> _Upload | None:
        with self._lock:
            entry = self._uploads.pop(upload_id, None)
        if entry:
            entry.expiry.cancel()
        return entry


def require_room(size: int) -> None:
    """Raises unless the host can spare `size` bytes, so that a caller's bytes cannot have the engine killed."""
    if size > host_memory.available() // 2:
        raise Error(
            Reason.OUT_OF_MEMORY,
            f"the engine's host cannot spare {size:,} bytes for these tensors; free some of its memory",
        )


def _unknown(upload_id: str) -> Error:
    return Error(
        Reason.INVALID_ARGUMENT,
        f"it has no upload {upload_id[:64]!r}: an upload serves one update, and is kept for "
        f"{upload.KEPT_SECONDS:.0f} s; upload the tensors again",
    )
