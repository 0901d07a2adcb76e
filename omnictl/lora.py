"""Gives an adapter one meaning for every engine: a pair of matrices for each module, with every scale folded in."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from omnictl.errors import Error, Reason, listing
from omnictl.shim.model import LoraPair
from omnictl.sources.lora_config import MERGE, Scale, Scales, as_config
from omnictl.sources.spelling import PACKED, Experts, Shapes, Spelling
from omnictl.tensors.boxes import Shape, row_major
from omnictl.tensors.copy import Region
from omnictl.tensors.dtypes import fits

_KEY = re.compile(r"(.+)\.(lora_[AB]\.weight|lora_embedding_[AB])")
_LINEAR = ("lora_A.weight", "lora_B.weight")
_EMBEDDING = ("lora_embedding_A", "lora_embedding_B")
_KOHYA = re.compile(r"\.(?:lora[._](?:up|down)\.weight|alpha)$")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_BASE = re.compile(r"(.+)\.base_layer\.(weight|bias)")


class Form(NamedTuple):
    """A tensor's shape and dtype."""

    shape: Shape
    dtype: torch.dtype


class _Half(NamedTuple):
    """One matrix of a pair: its key in the adapter, whether it arrives transposed, and what scales it."""

    key: str
    transposed: bool
    factor: float


class _Run(NamedTuple):
    """Neighbouring matrices that have one factor. They arrive in buffer number `buffer`, which may be the result."""

    buffer: int
    start: int
    stop: int
    factor: float


class Folding:
    """Lays all of an adapter's pairs out in one flat tensor, so that it is scaled and moved in a few operations.

    A linear layer's `a` is [rank, in] and its `b` is [out, rank]. An embedding's `a` is [rank, width] and its `b` is
    [vocabulary, rank], so that its table too changes by `b @ a`. Anything that a pair cannot express is BAD_ADAPTER.
    Modules get the names in `spelling`, and PEFT's one pair for packed experts becomes a pair for each expert.
    """

    def __init__(self, peft_config: str, forms: Mapping[str, Form], dtype: torch.dtype, spelling: Spelling) -> None:
        self.forms, self._dtype = forms, dtype
        scales = Scales(as_config(peft_config))
        self._pairs = _pairs(scales, forms)
        self._names = {module: spelling.module(module) for module in self._pairs if not spelling.is_packed(module)}
        self._experts = {
            module: _experts(module, forms[a.key].shape[0] // scales.of(module).rank, forms[b.key], spelling)
            for module, (a, b) in self._pairs.items()
            if module not in self._names
        }
        self.modules = list(self._names.values())
        self.modules += [name for experts in self._experts.values() for names in experts.modules for name in names]
        if twice := [module for module, count in Counter(self.modules).items() if count > 1]:
            raise _bad(f"the adapter has two pairs for {listing(twice)}, under different names; send one")
        #: Where each tensor is to be copied to, among the buffers of `allocate`.
        self.places: dict[str, Region] = {}
        self._buffers = [Form((0,), dtype)]
        self._runs: list[_Run] = []
        #: Each matrix of the result: its shape, and its first element.
        self._matrices: dict[str, tuple[Shape, int]] = {}
        alike = defaultdict(list)
        for pair in self._pairs.values():
            for half in pair:
                alike[forms[half.key].dtype, half.factor].append(half)
        for (sent, factor), halves in alike.items():
            self._lay_out(halves, sent, factor)
        self._bases = {}
        for key, form in forms.items():
            if match := _BASE.fullmatch(key):
                self._bases[spelling.name(f"{match[1]}.{match[2]}")] = len(self._buffers)
                self.places[key] = Region(len(self._buffers), 0, row_major(form.shape), form.dtype)
                self._buffers.append(form)
        self.nbytes, self.sent_bytes = _bytes(self._buffers), _bytes(forms.values())

    def allocate(self, device: torch.device) -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._buffers]

    @torch.no_grad()
    def gather(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Buffers on the CPU, with each tensor in its place."""
        buffers = self.allocate(torch.device("cpu"))
        for key, (buffer, offset, strides, dtype) in self.places.items():
            buffers[buffer].as_strided(self.forms[key].shape, strides, offset // dtype.itemsize).copy_(tensors[key])
        return buffers

    def scale(self, buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        """Folds the scales into buffers that have been filled, and returns the flat tensor."""
        result = buffers[0]
        for buffer, start, stop, factor in self._runs:
            arrived = buffers[buffer] if buffer else result[start:stop]
            if factor != 1:
                arrived.mul_(factor)
            if buffer:
                result[start:stop] = arrived
        # The sum is several times quicker, and is finite unless a value is not or it overflows.
        if not result.sum().isfinite():
            for key, (shape, start) in self._matrices.items():
                if not result[start : start + math.prod(shape)].isfinite().all():
                    raise _bad(f"{key} holds NaN or infinity, or overflows {self._dtype}")
        return result

    def pairs(self, memory: torch.Tensor) -> dict[str, LoraPair]:
        """Each module's pair, as views of the flat tensor or of a copy of it."""
        views = {key: memory.as_strided(shape, (shape[1], 1), start) for key, (shape, start) in self._matrices.items()}
        pairs: dict[str, LoraPair] = {}
        for module, (a, b) in self._pairs.items():
            if module in self._experts:
                pairs.update(_pairs_of_experts(views[a.key], views[b.key], self._experts[module]))
            else:
                pairs[self._names[module]] = LoraPair(views[a.key], views[b.key])
        return pairs

    def bases(self, buffers: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """The base model's tensors that PEFT saved with the adapter, by their names in the checkpoint."""
        return {name: buffers[buffer].cpu() for name, buffer in self._bases.items()}

    def _lay_out(self, halves: Sequence[_Half], sent: torch.dtype, factor: float) -> None:
        """Gives `halves`, which arrive as `sent` and share `factor`, one run of the flat tensor.

        A value is scaled before it is cast. Where the order could matter, the run gets a wider buffer of its own.
        """
        exact = math.frexp(factor)[0] == 0.5 and self._dtype != torch.float16
        direct = sent == self._dtype or (fits(sent, self._dtype) and (factor == 1 or exact))
        buffer = 0 if direct else len(self._buffers)
        dtype = self._dtype if direct else torch.promote_types(sent, torch.float32)
        start = stop = self._buffers[0].shape[0]
        for key, transposed, _ in halves:
            rows, columns = self.forms[key].shape
            self._matrices[key] = ((columns, rows) if transposed else (rows, columns)), stop
            offset = (stop if direct else stop - start) * dtype.itemsize
            self.places[key] = Region(buffer, offset, (1, rows) if transposed else (columns, 1), dtype)
            stop += rows * columns
        self._buffers[0] = Form((stop,), self._dtype)
        if not direct:
            self._buffers.append(Form((stop - start,), dtype))
        self._runs.append(_Run(buffer, start, stop, factor))


def fold(
    peft_config: str,
    tensors: Mapping[str, torch.Tensor],
    dtype: torch.dtype = torch.float32,
    shapes: Shapes | None = None,
) -> dict[str, LoraPair]:
    """Each module's pair, in fresh memory on the CPU, for an engine whose checkpoint has these `shapes`."""
    forms = {key: Form(tuple(tensor.shape), tensor.dtype) for key, tensor in tensors.items()}
    folding = Folding(peft_config, forms, dtype, Spelling(shapes or {}))
    return folding.pairs(folding.scale(folding.gather(tensors)))


def _experts(module: str, count: int, b: Form, spelling: Spelling) -> Experts:
    experts = spelling.experts(module, count)
    if not experts.fits or b.shape[0] % len(experts.modules):
        raise _bad(
            f"by its shapes and the config's rank, {module} is for {count} experts with {b.shape[0]} outputs, which "
            "the engine's are not; check that the adapter is for this model, and that the config is PEFT's own"
        )
    return experts


def _pairs_of_experts(a: torch.Tensor, b: torch.Tensor, experts: Experts) -> Iterator[tuple[str, LoraPair]]:
    """Cuts the one pair of a layer's packed experts into a pair for each expert's projection.

    PEFT stacks A's rows expert by expert, and B's columns rank by rank. The gate and the up projection share A.
    """
    projections, count = len(experts.modules), len(experts.modules[0])
    firsts = a.unflatten(0, (count, -1)).unbind(0)
    outputs = [b[row::projections] for row in range(projections)] if experts.interleaved else b.chunk(projections)
    for names, rows in zip(experts.modules, outputs, strict=True):
        yield from zip(names, map(LoraPair, firsts, rows.unflatten(1, (-1, count)).unbind(2)), strict=True)


def _pairs(scales: Scales, forms: Mapping[str, Form]) -> dict[str, tuple[_Half, _Half]]:
    """Each module's two matrices. Refuses an adapter that holds anything but pairs."""
    modules: dict[str, dict[str, Form]] = defaultdict(dict)
    others = []
    for key, form in forms.items():
        if match := _KEY.fullmatch(key):
            modules[match[1]][match[2]] = form
        elif not _BASE.fullmatch(key):
            others.append(key)
    if any(map(_KOHYA.search, others)):
        raise _bad(
            f"{listing(others, 3)} are in kohya's format; send them through omnictl's client, which converts them, "
            "or load them with diffusers' load_lora_weights and save them with save_lora_weights"
        )
    if others:
        raise _bad(f"the adapter holds trained tensors that are not LoRA pairs: {listing(others)}; {MERGE}")
    if not modules:
        raise _bad("the adapter has no tensors")
    return {module: _checked(module, halves, scales.of(module)) for module, halves in modules.items()}


def _checked(module: str, halves: dict[str, Form], scale: Scale) -> tuple[_Half, _Half]:
    """A module's matrices `a` and `b`, once their names, shapes and dtypes are checked."""
    keys = _LINEAR if halves.keys() & _LINEAR else _EMBEDDING
    if halves.keys() != set(keys):
        raise _bad(f"{module} has {listing(halves)}, but a pair is {keys[0]} and {keys[1]}")
    if "base_layer" in module.split("."):
        raise _bad(f"{module} is an adapter on a bare parameter that is not one of packed experts; {MERGE}")
    for key in keys:
        tensor, name = halves[key], f"{module}.{key}"
        if len(tensor.shape) > 2:
            raise _bad(f"{name} has the shape {list(tensor.shape)}, and only matrices can be served; {MERGE}")
        if len(tensor.shape) < 2 or 0 in tensor.shape:
            raise _bad(f"{name} ({list(tensor.shape)}) is no whole matrix; gather a sharded adapter before saving it")
        if tensor.dtype not in _DTYPES:
            raise _bad(f"{name} is {tensor.dtype}; an adapter must be fp32, bf16 or fp16")
    a, b = (halves[key] for key in keys)
    stacked = a.shape[0] // scale.rank if PACKED.fullmatch(module) else 1
    if not a.shape[0] == b.shape[1] == scale.rank * stacked:
        raise _bad(
            f"{module} has {keys[0]} {list(a.shape)} and {keys[1]} {list(b.shape)}, "
            f"but the config's r and rank_pattern give it rank {scale.rank}"
        )
    transposed = keys is _EMBEDDING
    first, second = keys[::-1] if transposed else keys
    return _Half(f"{module}.{first}", transposed, 1.0), _Half(f"{module}.{second}", transposed, scale.factor)


def _bytes(forms: Iterable[Form]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)


def _bad(message: str) -> Error:
    return Error(Reason.BAD_ADAPTER, message)
