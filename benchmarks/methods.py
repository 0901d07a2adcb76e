"""The trainer's process: times each way of handing the weights over, in turn."""

from __future__ import annotations

import base64
import contextlib
import functools
import importlib
import math
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from typing import Any

import torch

from benchmarks import verl_transfer
from benchmarks.cases import Case
from benchmarks.memory import MemoryMeter
from benchmarks.receivers import Remote, trim
from benchmarks.trainer import Trainer

Result = dict[str, Any]
_VLLM_IPC = "vllm.distributed.weight_transfer.ipc_engine"


def main(case: Case, rounds: int, engine: Connection, turn: Event, results: Connection) -> None:
    """Sends (method, result) as each is known."""
    methods = {"verl": Bench.verl} if case.peers else {}
    methods["omnictl"] = Bench.omnictl
    if (case.engine, case.device) == ("vllm", "cuda"):
        methods["vllm-ipc"] = Bench.vllm_ipc  # last, since a failure would leave the model half unloaded
        with contextlib.suppress(ImportError):
            importlib.import_module(_VLLM_IPC)  # while the engine starts
    turn.wait()
    results.send(("limit", flat_copy(case, rounds)))
    bench = Bench(case, rounds, Remote(engine))
    for name, method in methods.items():
        try:
            results.send((name, method(bench)))
        except Exception as error:
            traceback.print_exc()
            results.send((name, {"error": repr(error)}))
    engine.send(("exit", ()))


def flat_copy(case: Case, rounds: int) -> Result:
    """The hardware's limit: one copy of as many bytes as the engine takes."""
    elements = sum(math.prod(shape) for shape in case.shapes.tensors().values()) // case.ranks
    source, target = (torch.ones(elements, dtype=torch.bfloat16, device=case.device) for _ in range(2))

    def copy() -> None:
        target.copy_(source)
        if case.device == "cuda":
            torch.cuda.synchronize()

    copy()
    device = torch.cuda.get_device_name() if case.device == "cuda" else "cpu"
    return {"ms": [_timed(copy)[0] for _ in range(rounds)], "device": device}


class Bench:
    def __init__(self, case: Case, rounds: int, engine: Remote) -> None:
        trim()
        self._case, self._rounds, self._engine, self._trainer = case, rounds, engine, Trainer(case)
        self._engine_pid = engine.result()

    def omnictl(self) -> Result:
        import omnictl

        case, meter = self._case, self._meter()
        options = {"max_staging_bytes": case.max_staging_bytes} if case.max_staging_bytes else {}
        with contextlib.ExitStack() as stack:
            address = self._engine("open")
            stack.callback(self._engine, "close")
            fleet = stack.enter_context(omnictl.connect(address, resident=not case.reallocates))
            fleet.wait_ready()

            def update() -> Any:
                return fleet.update_weights(self._trainer.source(), **options)

            self._trainer.step()
            first = _timed(update)[0]
            self._trainer.step()
            second = _timed(update)[0]
            result, reports = self._measure(update, meter)
        return result | {
            "first_ms": first,
            "second_ms": second,
            "pause_ms": [report.pause_seconds * 1e3 for report in reports],
            "setting": reports[-1].transport,
            "replayed_bytes": reports[-1].replayed_bytes,
            "reloaded_bytes": reports[-1].reloaded_bytes,
        }

    def verl(self) -> Result:
        def update(socket: str, bucket_mib: int) -> None:
            weights: Any = self._trainer.tensors()
            if self._case.fp32:  # as verl's FSDP trainer does
                weights = ((name, tensor.to(torch.bfloat16, non_blocking=True)) for name, tensor in weights)
            call_receiver = functools.partial(self._engine.start, "receive_from_verl", socket)
            verl_transfer.send(weights, socket, bucket_mib, self._case.device, call_receiver)
            self._engine.result()

        with tempfile.TemporaryDirectory() as folder:
            sizes = verl_transfer.BUCKETS[self._case.device]
            return self._best({f"{mib} MiB": functools.partial(update, f"ipc://{folder}/verl", mib) for mib in sizes})

    def vllm_ipc(self) -> Result:
        ipc = importlib.import_module(_VLLM_IPC)
        client = _VllmClient(self._engine)

        def update(packed: bool) -> None:
            if client.packed != packed:
                client.init_weight_transfer_engine({"packed": packed})
            ipc.IPCTrainerWeightTransferEngine(
                client=client, source=self._trainer.tensors(), packed=packed, packed_buffer_size_bytes=2 << 30
            ).send_weights()
            self._engine("call_llm", "reset_prefix_cache")

        return self._best({"unpacked": lambda: update(False), "packed, 2048 MiB": lambda: update(True)})

    def _best(self, settings: dict[str, Callable[[], None]]) -> Result:
        """Measures a peer at the setting that does best in two trials."""
        first = _timed(next(iter(settings.values())))[0]
        trials = {name: min(_timed(update)[0] for _ in range(2)) for name, update in settings.items()}
        best = min(trials, key=trials.__getitem__)
        return self._measure(settings[best], self._meter())[0] | {"first_ms": first, "setting": best, "trials": trials}

    def _measure(self, update: Callable[[], Any], meter: MemoryMeter) -> tuple[Result, list[Any]]:
        timed = []
        for _ in range(self._rounds):
            self._trainer.step()
            timed.append(_timed(update))
        # In a round of its own, since watching memory takes time.
        self._trainer.step()
        extra = meter.peak_during(update)
        if wrong := self._engine("wrong_parameters", self._trainer.steps):
            raise AssertionError(f"{len(wrong)} of the engine's parameters are wrong, such as {wrong[0]}")
        return {"ms": [ms for ms, _ in timed], "extra_bytes": extra}, [value for _, value in timed]

    def _meter(self) -> MemoryMeter:
        self._engine("trim")
        trim()
        return MemoryMeter(self._case.device, self._engine_pid)


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    value = function()
    return (time.perf_counter() - start) * 1e3, value


class _VllmClient:
    """What vLLM's sender calls. It encodes handles as vLLM's HTTP client does, and sends them down our pipe."""

    def __init__(self, engine: Remote) -> None:
        self._call = functools.partial(engine, "call_llm")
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
