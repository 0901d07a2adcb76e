"""A manifest is the list of an update's tensors: names, dtypes and shapes."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Sequence, Set

import numpy as np

from omnictl.errors import Error, Reason, listing
from omnictl.v1.types_pb2 import Dtype, TensorSpec
from omnictl.v1.weight_service_pb2 import PlanUpdateRequest

MAX_TENSORS = 1_000_000
MAX_NAME = 1024
MAX_DIMENSIONS = 8
MAX_ELEMENTS = 1 << 40
#: How many manifests a server remembers by fingerprint.
REMEMBERED = 8


def _item_bytes(dtype_name: str) -> int:
    """The first number in a dtype's name is its size in bits. Only bool has none."""
    bits = re.search(r"\d+", dtype_name)
    return int(bits[0]) // 8 if bits else 1


_ITEM_BYTES = {number: _item_bytes(name) for name, number in Dtype.items() if number}


def prefix(component: str) -> str:
    """What `component` puts before each name."""
    return f"{component}." if component else ""


def check(tensors: Sequence[TensorSpec]) -> None:
    if len(tensors) > MAX_TENSORS:
        raise Error(Reason.LIMIT_EXCEEDED, f"{len(tensors):,} tensors are over the limit of {MAX_TENSORS:,}")
    seen, twice = set(), []
    for spec in tensors:
        name = spec.name
        if not 0 < len(name) <= MAX_NAME:
            reason = Reason.LIMIT_EXCEEDED if name else Reason.INVALID_ARGUMENT
            raise Error(reason, f"a tensor's name must have 1 to {MAX_NAME} characters: {name[:80]!r}")
        if spec.dtype not in _ITEM_BYTES:
            raise Error(Reason.DTYPE_MISMATCH, f"{name} has no known dtype; see omnictl.v1.Dtype")
        if len(spec.shape) > MAX_DIMENSIONS or math.prod(size or 1 for size in spec.shape) > MAX_ELEMENTS:
            raise Error(Reason.LIMIT_EXCEEDED, f"{name} is over {MAX_DIMENSIONS} dimensions or 2^40 elements")
        if name in seen:
            twice.append(name)
        seen.add(name)
    if twice:
        raise duplicates(twice)


def check_component(component: str, needed: Set[str]) -> None:
    start = prefix(component)
    if component and not any(name.startswith(start) for name in needed):
        parts = listing(sorted({name.partition(".")[0] for name in needed}))
        raise Error(Reason.UNKNOWN_COMPONENT, f"the engine has no component {component!r}; it has {parts}")


def duplicates(names: Iterable[str]) -> Error:
    return Error(Reason.DUPLICATE_TENSOR, f"sent more than once: {listing(names)}; send each tensor once")


def fingerprint(tensors: Sequence[TensorSpec], component: str) -> bytes:
    canonical = PlanUpdateRequest(tensors=tensors, component=component).SerializeToString()
    return hashlib.sha256(canonical).digest()


def summary(digests: Iterable[tuple[str, int]]) -> int:
    """One digest, never 0, for named tensors in any order."""
    return int.from_bytes(hashlib.sha256(repr(sorted(digests)).encode()).digest()[:8], "little") | 1


def content_keys(tensors: Iterable[TensorSpec]) -> np.ndarray:
    """An odd number for each tensor, which stands for its name and shape in `content`."""
    hashes = (hashlib.blake2b(f"{spec.name}{list(spec.shape)}".encode(), digest_size=8).digest() for spec in tensors)
    return np.frombuffer(b"".join(hashes), "<u8") | np.uint64(1)


def content(keys: np.ndarray, digests: bytes) -> int:
    """One digest, never 0, for the tensors that an owner sends, in any order. `digests` has 8 bytes for each."""
    return int((keys * (np.frombuffer(digests, "<u8") + np.uint64(1))).sum()) or 1


def reused_id(update_id: str, difference: str) -> Error:
    return Error(
        Reason.UPDATE_ID_REUSED,
        f"update {update_id!r} has been applied already, {difference}; give each update an id of its own, "
        "also in a resumed run, or leave update_id out",
    )


def changed_files(path: str) -> Error:
    return Error(Reason.DIGEST_MISMATCH, f"{path} no longer holds what the other replicas loaded from it")


def size(tensors: Iterable[TensorSpec]) -> int:
    return sum(math.prod(spec.shape) * _ITEM_BYTES[spec.dtype] for spec in tensors)


def unknown_fingerprint() -> Error:
    return Error(Reason.MANIFEST_UNKNOWN, "it does not know this manifest or sender; call PlanUpdate, then retry")


def no_base() -> Error:
    return Error(Reason.MANIFEST_UNKNOWN, "it cannot apply a delta to the weights that it has; send whole tensors")


def unknown_tensors(names: Sequence[str], known: Iterable[str]) -> Error:
    """The error for tensors that the engine lacks. It names the nearest known one, which usually shows the cause."""
    words = set(names[0].split("."))
    nearest = max(sorted(known), key=lambda name: len(words & set(name.split("."))), default=None)
    hint = f", such as {nearest}" if nearest else ""
    return Error(
        Reason.UNKNOWN_TENSOR,
        f"the engine's model has no {listing(names)}; check that it is the same model, "
        f"and send its checkpoint's names{hint}",
    )


def missing_tensors(names: Iterable[str]) -> Error:
    return Error(
        Reason.MISSING_TENSOR,
        f"the update lacks {listing(sorted(names))}; check that it is the same model, and send them too, "
        "address one part with `component`, or pass partial=True to leave them as they are",
    )
