"""What runs in vLLM's worker: a load format that needs no checkpoint, and the benchmark's calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader, reload

from benchmarks import memory, tracer, verl_transfer
from benchmarks.shapes import COLD, Shapes, checksums, seeded
from omnictl_vllm import WorkerExtension

tracer.install()


@register_model_loader("seeded")
class SeededLoader(BaseModelLoader):
    """A cold load through the model's own loader and processing, of tensors that are made on the spot."""

    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        if self.load_config.model_loader_extra_config["post_load_hook"]:
            model.__class__ = type(type(model).__name__, (PostLoadHook, type(model)), {})
        _load(model, self.load_config, COLD)


class PostLoadHook:
    """Gives a model a hook of its own, which derives state from the weights."""

    def process_weights_after_loading(self: Any) -> None:
        self.derived = self.model.norm.weight.detach().float().sum()


def _load(model: Any, load_config: Any, step: int) -> None:
    shapes = Shapes(**load_config.model_loader_extra_config["shapes"])
    tensors = seeded(shapes.tensors(), step, model.model.norm.weight.device)
    model.load_weights(_in_block_fp8(tensors) if load_config.model_loader_extra_config["block_fp8"] else tensors)


def _in_block_fp8(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """In plain torch, so that the cold load shares no code with the updates that are compared with it."""
    for name, tensor in tensors:
        if not name.endswith("_proj.weight"):
            yield name, tensor
            continue
        blocks = tensor.float().view(len(tensor) // 128, 128, -1, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / blocks.new_tensor(448)
        yield name, (blocks / scales + 0).clamp(-448, 448).to(torch.float8_e4m3fn).view(tensor.shape)
        yield f"{name}_scale_inv", scales[:, 0, :, 0]


class Extension(WorkerExtension):
    device: torch.device
    model_runner: Any
    vllm_config: Any

    def benchmark_receive_from_verl(self, socket: str) -> None:
        model, config = self.model_runner.get_model(), self.vllm_config
        if not config.model_config.quantization:
            verl_transfer.receive(model.load_weights, socket, self.device)
            return

        def load(weights: Any) -> None:
            # The reload keeps a layer's tensors until it has all of them, and by then the bucket may be refilled.
            model.load_weights((name, tensor.clone()) for name, tensor in weights)

        with set_current_vllm_config(config), torch.no_grad():
            reload.initialize_layerwise_reload(model)
            verl_transfer.receive(load, socket, self.device)
            reload.finalize_layerwise_reload(model, config.model_config)

    @torch.no_grad()
    def benchmark_load(self, step: int) -> None:
        _load(self.model_runner.get_model(), self.vllm_config.load_config, step)
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def benchmark_checksums(self) -> list[float]:
        model = self.model_runner.get_model()
        tensors = list(model.parameters())
        for module in model.modules():
            if isinstance(getattr(module, "lora_a_stacked", None), tuple):  # the one slot of adapters
                tensors += [*module.lora_a_stacked, *module.lora_b_stacked]
        return [*checksums(tensors), float(getattr(model, "derived", 0))]

    def benchmark_trim(self) -> None:
        memory.trim()

    def benchmark_start_trace(self) -> None:
        tracer.start()

    def benchmark_stop_trace(self) -> dict[str, Any]:
        return tracer.stop()
