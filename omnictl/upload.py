"""Passes a caller's stream of bytes on, a chunk at a time: a gateway to its replicas, and a replica to its workers."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterable

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason
from omnictl.internal.v1.upload_pb2 import PutChunkRequest
from omnictl.v1.offer_pb2 import UploadTensorsRequest, UploadTensorsResponse

#: What a replica holds at once, and how long it keeps an upload that no update has taken.
MOST_BYTES, KEPT_SECONDS = 8 << 30, 600.0

_CHUNK_BYTES = 16 << 20
_ABANDON_SECONDS = 2.0


def relay(
    requests: Iterable[UploadTensorsRequest], put: Callable[[PutChunkRequest, Deadline], object], deadline: Deadline
) -> UploadTensorsResponse:
    """Hands an upload to `put` in chunks, under a new id. If the stream fails, it tells `put` to abandon it."""
    upload_id = uuid.uuid4().hex
    size = offset = 0
    try:
        for request in requests:
            size = size or request.size
            data = request.data
            if size > MOST_BYTES:
                raise over_the_limit(size)
            if not size or request.size not in (0, size) or offset + len(data) > size:
                raise _wrong_size(size, offset + len(data))
            for start in range(0, len(data), _CHUNK_BYTES):
                piece = data[start : start + _CHUNK_BYTES]
                put(PutChunkRequest(upload_id=upload_id, size=size, offset=offset + start, data=piece), deadline)
            offset += len(data)
        if not 0 < size == offset:
            raise _wrong_size(size, offset)
    except Exception:
        with contextlib.suppress(Error):  # a worker that misses this drops the upload when it expires
            put(PutChunkRequest(upload_id=upload_id, abandon=True), Deadline(_ABANDON_SECONDS))
        raise
    return UploadTensorsResponse(upload_id=upload_id)


def over_the_limit(size: int) -> Error:
    return Error(
        Reason.LIMIT_EXCEEDED,
        f"uploads of {size:,} bytes would be over the limit of {MOST_BYTES >> 30} GiB at a time; "
        "offer a file or CUDA memory instead",
    )


def _wrong_size(size: int, brought: int) -> Error:
    return Error(
        Reason.INVALID_ARGUMENT,
        f"the upload's `size` is {size:,} and it has brought {brought:,} bytes; set it in the first message",
    )
