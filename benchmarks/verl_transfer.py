"""verl's bucketed transfer, from the installed package. Its one file is loaded by path, since the rest needs Ray."""

from __future__ import annotations

import asyncio
import importlib.metadata
import importlib.util
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from functools import lru_cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

#: The sizes that are tried, in MiB.
BUCKETS = {"cuda": (512, 2048, 4096), "cpu": (304, 512, 2048)}
#: When one end fails, the other would wait for ever.
_TIMEOUT_MS = 20_000


def send(weights: Iterable[Any], socket: str, bucket_mib: int, device: str, call_receiver: Callable[[], None]) -> None:
    class Sender(_module(device).BucketedWeightSender):  # type: ignore[misc]
        def _init_socket(self) -> None:
            # A receiver that comes before the socket is bound waits 100 ms to try again, which would be unfair.
            super()._init_socket()
            self.socket.rcvtimeo = _TIMEOUT_MS
            call_receiver()

    asyncio.run(Sender(socket, bucket_mib, use_shm=device == "cpu").async_send_weights(weights))


@torch.no_grad()
def receive(load: Callable[[Any], object], socket: str, device: torch.device) -> None:
    class Receiver(_module(device.type).BucketedWeightReceiver):  # type: ignore[misc]
        def _init_socket(self) -> None:
            super()._init_socket()
            self.socket.rcvtimeo = _TIMEOUT_MS

    receiver = Receiver(socket, device, use_shm=device.type == "cpu")
    receiver.receive_weights(lambda weights, is_last: load(weights))


async def _asynchronously(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


@lru_cache
def _module(device: str) -> ModuleType:
    no_device = SimpleNamespace(synchronize=lambda: None, empty_cache=lambda: None)
    stand_ins: dict[str, Any] = {
        "verl.utils.device": SimpleNamespace(
            get_device_id=torch.cuda.current_device,
            get_device_name=lambda: device,
            get_torch_device=lambda: torch.cuda if device == "cuda" else no_device,
            is_support_ipc=lambda: device == "cuda",
        ),
        "verl.workers.rollout.utils": SimpleNamespace(ensure_async_iterator=_asynchronously),
    }
    for name, stand_in in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(vars(stand_in))
    file = "verl/workers/rollout/vllm_rollout/bucketed_weight_transfer.py"
    path = str(importlib.metadata.distribution("verl").locate_file(file))
    spec = importlib.util.spec_from_file_location("verl_bucketed_weight_transfer", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
