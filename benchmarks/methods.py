"""The ways to hand weights over: omnictl's, and the peers'."""

from __future__ import annotations

import base64
import functools
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import verl_transfer
from benchmarks.cases import Case
from benchmarks.engines.base import POLICY, save_adapter
from benchmarks.remote import Remote
from benchmarks.shapes import lora_config
from benchmarks.trainer import Trainer, synchronize

#: Hands the weights over once. It may return figures of its own; "ms" among them replaces the time of the whole call.
Send = Callable[[], dict[str, Any] | None]
_BUCKET = "flattened_bucket"


def milliseconds(function: Callable[..., object], *args: object, **kwargs: object) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return (time.perf_counter() - start) * 1e3


@dataclass
class Sides:
    """The two ends of one row."""

    case: Case
    engine: Remote
    trainer: Trainer
    #: The trainer's other ranks.
    others: list[Remote]
    folder: Path
    #: The step whose values the trainer has.
    step: int = 0

    def on_every_rank(self, method: str, *args: object) -> Any:
        for other in self.others:
            other.start(method, *args)
        value = getattr(self.trainer, method)(*args)
        for other in self.others:
            other.result()
        return value


def _figures(report: Any) -> dict[str, Any]:
    written = {"replayed_bytes": report.replayed_bytes, "reloaded_bytes": report.reloaded_bytes}
    return {"pause_ms": report.pause_seconds * 1e3, "transport": report.transport, **written}


def update(sides: Sides) -> dict[str, Send]:
    return {"": lambda: _figures(sides.on_every_rank("update"))}


def add_lora(sides: Sides) -> dict[str, Send]:
    trainer, config = sides.trainer, lora_config(sides.case.lora_rank)
    return {"": lambda: _figures(trainer.fleet.add_lora(POLICY, trainer.weights, config=config))}


def sleep(sides: Sides) -> dict[str, Send]:
    fleet = sides.trainer.fleet
    return {"": lambda: _cycle(functools.partial(fleet.sleep, level=2), fleet.wake, sides.trainer.update)}


def own_sleep(sides: Sides) -> dict[str, Send]:
    def wake(tags: list[str] | None = None) -> None:
        sides.engine("call", "wake_up", tags)

    def load() -> None:
        sides.engine("in_worker", "load", sides.step)

    return {"": lambda: _cycle(lambda: sides.engine("call", "sleep", 2), wake, load)}


def _cycle(sleep: Callable[[], object], wake: Callable[..., object], load: Callable[[], object]) -> dict[str, Any]:
    """The colocated cycle. Its time leaves out the update between the two wakes."""
    times = {"sleep_ms": milliseconds(sleep), "wake_weights_ms": milliseconds(wake, tags=["weights"])}
    update_ms = milliseconds(load)
    times["wake_ms"] = milliseconds(wake)
    return {"ms": sum(times.values()), **times, "update_ms": update_ms}


def save_and_load(sides: Sides) -> dict[str, Send]:
    def send() -> None:
        save_adapter(sides.trainer.weights, sides.case.lora_rank, sides.folder / "adapter")
        sides.engine("load_adapter", sides.folder / "adapter")

    return {"": send}


def verl(sides: Sides) -> dict[str, Send]:
    socket, device = f"ipc://{sides.folder}/verl", sides.case.device

    def send(bucket_mib: int) -> None:
        call_receiver = functools.partial(sides.engine.start, "receive_from_verl", socket)
        verl_transfer.send(sides.trainer.tensors(), socket, bucket_mib, device, call_receiver)
        sides.engine.result()

    sizes = verl_transfer.BUCKETS[device]
    if next(sides.trainer.tensors())[
        1
    ].is_cpu:  # A tensor that is larger than the bucket goes by CUDA IPC or not at all.
        largest = max(tensor.nbytes for _, tensor in sides.trainer.tensors())
        sizes = tuple(mib for mib in sizes if mib << 20 >= largest)
    return {f"{mib} MiB": functools.partial(send, mib) for mib in sizes}


def vllm_ipc(sides: Sides) -> dict[str, Send]:
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerWeightTransferEngine

    client = _VllmClient(sides.engine)

    def send(packed: bool) -> None:
        if client.packed != packed:
            client.init_weight_transfer_engine({"packed": packed})
        IPCTrainerWeightTransferEngine(
            client=client, source=sides.trainer.tensors(), packed=packed, packed_buffer_size_bytes=2 << 30
        ).send_weights()
        sides.engine("call", "reset_prefix_cache")

    return {"packed, 2048 MiB": lambda: send(True), "unpacked": lambda: send(False)}


class _VllmClient:
    """What vLLM's sender calls. It encodes handles as vLLM's HTTP client does, and sends them down our pipe."""

    def __init__(self, engine: Remote) -> None:
        self._call = functools.partial(engine, "call")
        self.packed: bool | None = None

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._call("init_weight_transfer_engine", {"init_info": init_info})
        self.packed = init_info["packed"]

    def start_weight_update(self) -> None:
        self._call("start_weight_update")

    def update_weights(self, info: dict[str, Any]) -> None:
        info["ipc_handles_pickled"] = base64.b64encode(pickle.dumps(info.pop("ipc_handles"))).decode()
        self._call("update_weights", {"update_info": info})

    def finish_weight_update(self) -> None:
        self._call("finish_weight_update")


def sglang_tensors(sides: Sides) -> dict[str, Send]:
    def send(load_format: str | None, bucket_mib: int) -> None:
        sides.engine("call", "begin_weight_update")
        for bucket, last in _buckets(sides.trainer.tensors(), bucket_mib << 20):
            payload = _flattened(bucket) if load_format else bucket
            synchronize(sides.case.device)
            sides.engine("update_tensors", _serialised(payload), load_format, last)
        sides.engine("call", "end_weight_update")

    settings = {f"{_BUCKET}, {mib} MiB": functools.partial(send, _BUCKET, mib) for mib in (4096, 2048, 512)}
    return settings | {"all tensors in one call": functools.partial(send, None, 1 << 20)}


def sglang_adapter(sides: Sides) -> dict[str, Send]:
    def send(load_format: str | None) -> None:
        weights = sides.trainer.weights
        payload = _flattened(list(weights.items())) if load_format else weights
        sides.engine("load_adapter_tensors", _serialised(payload), load_format)

    return {_BUCKET: lambda: send(_BUCKET), "tensors": lambda: send(None)}


def _buckets(tensors: Iterable[Any], limit: int) -> Iterator[tuple[list[Any], bool]]:
    """Yields each bucket, and whether it is the last."""
    bucket, size = [], 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket, False
            bucket, size = [], 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    yield bucket, True


def _flattened(tensors: list[Any]) -> dict[str, Any]:
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    bucket = FlattenedTensorBucket(tensors)
    return {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}


def _serialised(payload: object) -> bytes:
    from sglang.srt.utils import MultiprocessingSerializer

    return MultiprocessingSerializer.serialize(payload)


#: Each gives its settings by name.
METHODS: dict[str, Callable[[Sides], dict[str, Send]]] = {
    "update": update,
    "add_lora": add_lora,
    "sleep": sleep,
    "own-sleep": own_sleep,
    "save-and-load": save_and_load,
    "verl": verl,
    "vllm-ipc": vllm_ipc,
    "sglang-tensors": sglang_tensors,
    "sglang-adapter": sglang_adapter,
}
#: What a method or a source needs that is slow to import, so the trainer does it while the engine starts.
IMPORTS = {
    "vllm-ipc": "vllm.distributed.weight_transfer.ipc_engine",
    "sglang-tensors": "sglang.srt.utils",
    "sglang-adapter": "sglang.srt.utils",
    "module": "transformers.models.qwen3_moe.modeling_qwen3_moe",
}
