"""The hardware's limits. Each floor yields a function that moves as many bytes as an update does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
import torch.multiprocessing  # lets a CUDA tensor cross a pipe

from benchmarks.cases import Case, Row
from benchmarks.remote import Remote
from benchmarks.shapes import COLD, bf16_bytes, seeded
from benchmarks.trainer import shapes_of, synchronize

_PIECE = 512 << 20
_SLOT_ELEMENTS = 256 << 20


@contextlib.contextmanager
def flat_copy(case: Case, row: Row, engine: Remote) -> Iterator[Callable[[], None]]:
    """Within one process. It repeats one piece that is larger than any cache, to leave room for the engines."""
    total = bf16_bytes(shapes_of(case, row))
    target = torch.zeros(min(total, _PIECE), dtype=torch.uint8, device=case.device)
    source = target.cpu().pin_memory() if row.source == "pinned" else target.clone()

    def copy() -> None:
        for left in range(total, 0, -_PIECE):
            target[:left].copy_(source[:left], non_blocking=True)
        synchronize(case.device)

    yield copy


@contextlib.contextmanager
def ring(case: Case, row: Row, engine: Remote) -> Iterator[Callable[[], None]]:
    """Packs each tensor into a kept view of two slots of 512 MiB, which the engine's process empties in turn."""
    slots = torch.empty(2, _SLOT_ELEMENTS, dtype=torch.bfloat16, device="cuda")
    buckets: list[list[tuple[torch.Tensor, torch.Tensor]]] = []
    sizes: list[int] = []
    for _, tensor in seeded(case.shapes.tensors(), COLD, "cuda"):
        for piece in tensor.view(-1).split(_SLOT_ELEMENTS):
            if not sizes or sizes[-1] + len(piece) > _SLOT_ELEMENTS:
                buckets.append([])
                sizes.append(0)
            buckets[-1].append((slots[(len(sizes) - 1) % 2].narrow(0, sizes[-1], len(piece)), piece))
            sizes[-1] += len(piece)

    def stream() -> None:
        for index, bucket in enumerate(buckets):
            if index >= 2:
                engine.result()
            for view, piece in bucket:
                view.copy_(piece)
            torch.cuda.synchronize()
            engine.start("empty_slot", index % 2, sizes[index])
        for _ in buckets[:2]:
            engine.result()

    engine("map_ring", slots)
    yield stream
    engine("map_ring", None)


FLOORS = {"copy": flat_copy, "ring": ring}
