"""A slow reference for the copier, and random moves to check it with on any device."""

import itertools
import math
import random

import numpy as np
import torch

from omnictl.tensors.copy import INFINITE, NAN, TOO_BIG_FOR_HALF, Copier, Memory, Move, Region, Sums

CASTABLE = [torch.float32, torch.bfloat16, torch.float16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
EXACT = [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float64, torch.complex64, *FP8]
LAYOUTS = ["dense", "sliced", "transposed", "shifted", "unaligned"]


def raw(tensor):
    """A tensor's bytes on the CPU, with a last dimension for those of one element."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8).view(*tensor.shape, tensor.itemsize).numpy()


def reference_key(n):
    z = (n + 1) * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31 | 1


def reference_digest(tensor):
    if not tensor.numel():
        return 0
    width = (tensor.shape[-1] if tensor.dim() else 1) * tensor.itemsize
    columns = [reference_key(2 * c + 1) for c in range((width + 3) // 4)]
    total = 0
    for r, row in enumerate(map(bytes, raw(tensor).reshape(-1, width))):
        words = (int.from_bytes(row[at : at + 4], "little") for at in range(0, width, 4))
        total += reference_key(2 * r) * sum(word * key for word, key in zip(words, columns, strict=True))
    return total % 2**64


def reference_flags(tensor):
    wide = tensor if tensor.is_complex() else tensor.double()
    too_big = tensor.dtype in CASTABLE and (tensor.isfinite() & tensor.half().isinf()).any()
    return NAN * bool(wide.isnan().any()) | TOO_BIG_FOR_HALF * bool(too_big) | INFINITE * bool(wide.isinf().any())


def whole(slot, source, target=None, base=0, dtype=None):
    """The move of all of one tensor."""
    shape = tuple(source.shape)
    written = None if target is None else Region(base, 0, target.stride(), target.dtype)
    read = Region(base, 0, source.stride(), source.dtype)
    return Move(slot, shape, (0,) * len(shape), shape, read, written, dtype or source.dtype)


def run_copier(moves, sources, targets, sums):
    copier = Copier(moves, sources, targets)
    copier.run(sources, targets, sums)
    copier.wait()


def measure(*tensors, run=run_copier):
    """Each tensor's digest and flags."""
    sums = Sums(len(tensors))
    run([whole(i, tensor, base=i) for i, tensor in enumerate(tensors)], Memory(tensors), None, sums)
    return tuple(values.tolist() for values in sums.read())


def random_tensor(rng, shape, dtype, nan):
    """Any bits at all, or values like a model's with perhaps one outlier."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    if dtype in CASTABLE and rng.random() < 0.6:
        tensor = torch.randn(shape, generator=generator) * 0.1
        if tensor.numel():
            tensor.view(-1)[rng.randrange(tensor.numel())] = rng.choice([0, 3, -7e4, -math.inf, math.nan])
        tensor = tensor.to(dtype)
    else:
        size = (math.prod(shape) + 1) * dtype.itemsize
        bits = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8, generator=generator)
        tensor = bits.view(dtype)[1:].view(shape)
    return tensor if nan else tensor.masked_fill(tensor.isnan(), 0)


class Placed:
    """Room for a tensor in a buffer of bytes, with a margin that must stay as it is."""

    def __init__(self, shape, dtype, layout):
        order = range(len(shape)) if layout == "transposed" else reversed(range(len(shape)))
        strides, step = [0] * len(shape), 1
        for dim in order:
            strides[dim], step = step, step * max(1, shape[dim]) * (2 if layout == "sliced" else 1)
        self.shape, self.dtype, self.strides = shape, dtype, tuple(strides)
        self.offset = 32 + {"shifted": dtype.itemsize, "unaligned": 1}.get(layout, 0)
        self.buffer = np.full(self.offset + step * dtype.itemsize + 32, 0xA5, np.uint8)

    def fill(self, tensor):
        strides = (*(stride * self.dtype.itemsize for stride in self.strides), 1)
        np.ndarray((*self.shape, self.dtype.itemsize), np.uint8, self.buffer, self.offset, strides)[...] = raw(tensor)

    def to(self, device):
        return torch.from_numpy(self.buffer).to(device, copy=True)

    def region(self, base, origin):
        distance = sum(at * stride for at, stride in zip(origin, self.strides, strict=True))
        return Region(base, self.offset + distance * self.dtype.itemsize, self.strides, self.dtype)


def random_boxes(rng, shape):
    spans = []
    for size in shape:
        cut = rng.choice([0, 0, size // 2, rng.randint(0, size)])
        spans.append([(0, cut), (cut, size - cut)] if cut else [(0, size)])
    return [(tuple(s[0] for s in box), tuple(s[1] for s in box)) for box in itertools.product(*spans)]


def check_random_moves(seed, shapes, source_device="cpu", target_device="cpu", run=run_copier):
    """Moves a few tensors of each shape in one run, with random types, layouts and cuts."""
    rng = random.Random(seed)
    moves, sources, targets, written, expected = [], [], [], [], []
    for shape in shapes:
        old = rng.choice(CASTABLE if rng.random() < 0.6 else EXACT)
        new = rng.choice([old, *CASTABLE]) if old in CASTABLE else old
        digested, copied = rng.choice([old, new]), rng.random() < 0.8
        counted = not copied or rng.random() < 0.9
        layouts, boxes = rng.choices(LAYOUTS, [5, 3, 1, 1, 1], k=2), random_boxes(rng, shape)
        for _ in range(rng.choice([1, 1, 3])):
            # Devices differ in which NaN a cast gives.
            tensor, base = random_tensor(rng, shape, old, nan=old == new), len(sources)
            source, target = Placed(shape, old, layouts[0]), Placed(shape, new, layouts[1])
            source.fill(tensor)
            sources.append(source.to(source_device))
            targets.append(target.to(target_device))
            if copied:
                target.fill(tensor.to(new))
            written.append(target.buffer)
            expected.append((reference_digest(tensor.to(digested)), reference_flags(tensor)) if counted else (0, 0))
            for origin, extent in boxes:
                regions = source.region(base, origin), target.region(base, origin) if copied else None
                moves.append(Move(base if counted else -1, shape, origin, extent, *regions, digested))

    rng.shuffle(moves)
    sums = Sums(len(sources))
    run(moves, Memory(sources), Memory(targets), sums)
    assert list(zip(*(values.tolist() for values in sums.read()), strict=True)) == expected
    for target, buffer in zip(targets, written, strict=True):
        assert np.array_equal(target.cpu().numpy(), buffer)
