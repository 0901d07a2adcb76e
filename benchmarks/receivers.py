"""The engine's process. It answers the trainer's calls over a pipe; only omnictl's own traffic goes by gRPC."""

from __future__ import annotations

import gc
import os
import tempfile
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks import verl_transfer
from benchmarks.cases import Case
from benchmarks.fused_model import FusedModel
from benchmarks.shapes import Shapes, wrong_parameters


class Remote:
    """The trainer's end of the pipe."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __call__(self, method: str, *args: object) -> Any:
        self.start(method, *args)
        return self.result()

    def start(self, method: str, *args: object) -> None:
        self._pipe.send((method, args))

    def result(self) -> Any:
        failure, value = self._pipe.recv()
        if failure:
            raise RuntimeError(f"in the engine: {failure}")
        return value


def main(case: Case, pipe: Connection) -> None:
    """Its first message says that the engine has started."""
    with tempfile.TemporaryDirectory() as folder:
        engine = Vllm(case, folder) if case.engine == "vllm" else Embedded(case)
        pipe.send((None, os.getpid()))
        while (call := pipe.recv())[0] != "exit":
            try:
                pipe.send((None, getattr(engine, call[0])(*call[1])))
            except Exception as error:
                traceback.print_exc()
                pipe.send((repr(error), None))
        engine.exit()


def trim() -> None:
    """Returns cached memory, so that what is taken next shows."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class Embedded:
    def __init__(self, case: Case) -> None:
        self._shapes, self._model = case.shapes, FusedModel(case.shapes, case.device, case.ranks)

    def open(self) -> str:
        import omnictl

        self._server = omnictl.serve(self._model, listen="127.0.0.1:0")
        return self._server.address

    def close(self) -> None:
        self._server.close()

    def receive_from_verl(self, socket: str) -> None:
        verl_transfer.receive(self._model, socket)

    def wrong_parameters(self, step: int) -> list[str]:
        return wrong_parameters(self._model, self._shapes, step)

    def trim(self) -> None:
        trim()

    def exit(self) -> None:
        pass


class Vllm:
    def __init__(self, case: Case, folder: str) -> None:
        # vLLM's own transfer pickles its handles.
        os.environ.update(VLLM_ALLOW_INSECURE_SERIALIZATION="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
        import vllm

        from omnictl_vllm.extension import beside

        options: dict[str, Any] = {"enforce_eager": True}
        if case.device == "cuda":
            options = {
                "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
                "weight_transfer_config": {"backend": "ipc"},
            }
        self._shapes = case.shapes
        case.shapes.config().save_pretrained(folder)
        self._llm = vllm.LLM(
            folder,
            load_format="dummy",
            dtype="bfloat16",
            skip_tokenizer_init=True,
            max_model_len=256,
            max_num_seqs=4,
            kv_cache_memory_bytes=256 << 20,
            gpu_memory_utilization=0.05,  # with the cache's size given, this is only what must be free at the start
            worker_extension_cls=beside(f"{__name__}.VllmExtension"),
            **options,
        )

    def open(self) -> str:
        import omnictl

        self._replica = omnictl.attach(self._llm, listen="127.0.0.1:0")
        return self._replica.address

    def close(self) -> None:
        self._replica.close()

    def receive_from_verl(self, socket: str) -> None:
        self._llm.collective_rpc("benchmark_receive_from_verl", args=(socket,))
        self._llm.reset_prefix_cache()

    def call_llm(self, method: str, *args: object) -> None:
        getattr(self._llm, method)(*args)

    def wrong_parameters(self, step: int) -> list[str]:
        return self._llm.collective_rpc("benchmark_wrong_parameters", args=(vars(self._shapes), step))[0]

    def trim(self) -> None:
        self._llm.collective_rpc("benchmark_trim")

    def exit(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


class VllmExtension:
    """Mixed into vLLM's worker."""

    model_runner: Any

    def benchmark_receive_from_verl(self, socket: str) -> None:
        verl_transfer.receive(self.model_runner.get_model(), socket)

    def benchmark_wrong_parameters(self, shapes: dict[str, Any], step: int) -> list[str]:
        return wrong_parameters(self.model_runner.get_model(), Shapes(**shapes), step)

    def benchmark_trim(self) -> None:
        trim()
