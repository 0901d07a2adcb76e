"""Post-load processing: which layers have it, and how to run it again on new weights.

SGLang cannot undo it: most quantisation methods replace a layer's parameters with repacked ones that no loader can
fill. So each such layer is remembered as it was built. A reload fills and processes a blank copy, as a cold start
would, and then copies the results to the old addresses, which CUDA graphs hold.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from omnictl.shim.kernels import tensors_within
from omnictl.shim.model import Filled
from omnictl_sglang.compat import copies_dense_weights, cpu_has_amx_support, envs, is_cpu, is_npu, unquant

#: A parameter this small may be a scale whose initial value counts where a checkpoint has none.
SMALL = 4096


class Blank(NamedTuple):
    """A parameter as it was built, without its memory."""

    kind: type[torch.Tensor]
    shape: torch.Size
    dtype: torch.dtype
    attributes: dict[str, Any]
    values: bytes

    @classmethod
    def of(cls, parameter: torch.Tensor) -> Blank:
        values = b""
        if 0 < parameter.numel() <= SMALL and not parameter.is_meta:
            values = parameter.data.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        return cls(type(parameter), parameter.shape, parameter.dtype, dict(vars(parameter)), values)

    def build(self, device: torch.device, data: torch.Tensor | None) -> torch.Tensor:
        if data is None and self.values:
            data = torch.frombuffer(bytearray(self.values), dtype=self.dtype).reshape(self.shape).to(device)
        elif data is None:
            data = torch.zeros(self.shape, dtype=self.dtype, device=device)
        parameter = torch.Tensor._make_subclass(self.kind, data)
        vars(parameter).update(self.attributes)
        return parameter


class AsBuilt(NamedTuple):
    """A layer before it was loaded: its parameters, its attributes, and those of its quantisation method."""

    parameters: dict[str, Blank | None]
    layer: dict[str, Any]
    method: dict[str, Any]


def repacks(layer: Any) -> bool:
    """Whether post-load processing may change the layer. False only where it is known to do nothing."""
    method = getattr(layer, "quant_method", None)
    if method is None:
        return False
    if is_npu() or (is_cpu() and cpu_has_amx_support()):
        return True
    if type(method) is unquant.UnquantizedFusedMoEMethod:
        shuffled = unquant._use_aiter or envs.SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED.get()
        return shuffled or method.use_flashinfer_trtllm_moe or not method.runner.runner_backend.is_triton()
    if type(method) is unquant.UnquantizedLinearMethod:
        return copies_dense_weights()
    return type(method) is not unquant.UnquantizedEmbeddingMethod


def remember(model: torch.nn.Module) -> None:
    """Records each repacking layer as it was built. Call this before the model is loaded."""
    for layer in model.modules():
        if repacks(layer):
            blanks = {name: None if value is None else Blank.of(value) for name, value in layer._parameters.items()}
            state = {**vars(layer), "_parameters": {}, "_buffers": dict(layer._buffers)}
            vars(layer)["_omnictl_as_built"] = AsBuilt(blanks, state, dict(vars(layer.quant_method)))


def remembered(layer: torch.nn.Module) -> bool:
    return "_omnictl_as_built" in vars(layer)


def built_with(layer: Any, parameter: str) -> bool:
    """Whether a remembered layer had this parameter before it was loaded."""
    return layer._omnictl_as_built.parameters.get(parameter) is not None


@contextlib.contextmanager
def unprocessed(layer: Any, device: torch.device, filled: Filled) -> Iterator[None]:
    """Shows `layer` as it was built, until the block ends.

    On a real device, the tensors that the layer has at the end of the block are copied into its live ones.
    """
    built: AsBuilt = layer._omnictl_as_built
    method, live, live_method = layer.quant_method, vars(layer), vars(layer.quant_method)
    parameters = {
        name: blank and blank.build(device, filled.get((layer, name))) for name, blank in built.parameters.items()
    }
    buffers = {
        name: None if old is None else old.to(device, copy=True) for name, old in built.layer["_buffers"].items()
    }
    old = {} if device.type == "meta" else {**tensors_of(layer), **kernel_tensors(layer)}
    layer.__dict__ = fresh = {**built.layer, "_parameters": parameters, "_buffers": buffers}
    method.__dict__ = dict(built.method)
    try:
        yield
        new = {**tensors_of(layer), **kernel_tensors(layer)} if old else {}
    finally:
        layer.__dict__, method.__dict__ = live, live_method
    if device.type == "meta":
        return
    for name in old.keys() & new.keys():
        _overwrite(old[name], new[name], name)
    # Processing also sets numbers, such as the KV cache scale that attention keeps as a float.
    live.update({name: value for name, value in fresh.items() if type(value) is float and name in live})


@contextlib.contextmanager
def same_addresses(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Where a module's tensor is replaced meanwhile, puts the old one back, with the new values."""
    before = [(module, tensors_of(module)) for module in modules]
    yield
    for module, tensors in before:
        for name, new in tensors_of(module).items():
            old = tensors.get(name, new)
            if old is not new:
                _overwrite(old, new, name)
                setattr(module, name, old)


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters and buffers, and the tensors that it keeps as plain attributes."""
    every = {**vars(module), **module._buffers, **module._parameters}
    return {name: value for name, value in every.items() if isinstance(value, torch.Tensor)}


def kernel_tensors(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What a layer's quantisation method holds. With mxfp4 that is the experts themselves."""
    method = vars(layer).get("quant_method") or layer._modules.get("quant_method")
    return {f"quant_method{list(path)}": tensor for path, tensor in tensors_within(method).items()}


def _overwrite(old: torch.Tensor, new: torch.Tensor, name: str) -> None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise ValueError(f"processing made {name} {new.dtype} {list(new.shape)}, not {old.dtype} {list(old.shape)}")
    if old.data_ptr() != new.data_ptr():
        old.data.copy_(new.data)
