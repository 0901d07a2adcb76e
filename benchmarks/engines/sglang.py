"""An `sglang.Engine`. Without a GPU it needs the test platform."""

from __future__ import annotations

import functools
import itertools
import os
import time
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from benchmarks.cases import Case
from benchmarks.engines.base import POLICY, PROMPT, Engine
from benchmarks.shapes import COLD, PROJECTIONS, Shapes, lora_config, seeded

_OPTIONS = {
    "cpu": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "lora_backend": "torch_native",
        "sleep_on_idle": True,
    },
    "cuda": {"attention_backend": "triton", "sampling_backend": "pytorch", "mem_fraction_static": 0.9},
}


def _run_scheduler(shapes: Shapes, *args: Any, **kwargs: Any) -> None:
    """Turns the dummy load format into a cold load, through the model's own loader."""
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    def load(model: Any) -> None:
        model.load_weights(seeded(shapes.tensors(), COLD, next(model.parameters()).device))

    loader.initialize_dummy_weights = load
    run_scheduler_process(*args, **kwargs)


class Sglang(Engine):
    def __init__(self, case: Case, folder: Path) -> None:
        # torch's TCP rendezvous listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
        if case.device == "cpu":
            from sglang_testcpu import environment

            os.environ.update(environment(folder))
        from sglang.srt.entrypoints import engine

        engine.Engine.run_scheduler_process_func = staticmethod(functools.partial(_run_scheduler, case.shapes))
        options = _OPTIONS[case.device]
        if case.lora_rank:
            options |= {"enable_lora": True, "max_lora_rank": case.lora_rank, "lora_target_modules": PROJECTIONS}
            # Under the dummy format SGLang cannot read an adapter's folder, so this model needs a checkpoint.
            save_file(dict(seeded(case.shapes.tensors(), COLD, "cpu")), folder / "model.safetensors")
        self._rank, self._adapter, self._names = case.lora_rank, None, map("own-{}".format, itertools.count())
        case.shapes.config().save_pretrained(folder)
        self.engine = engine.Engine(
            model_path=str(folder),
            load_format="auto" if case.lora_rank else "dummy",
            dtype="bfloat16",
            host="127.0.0.1",
            skip_tokenizer_init=True,
            disable_cuda_graph=True,
            context_length=256,
            max_total_tokens=1024,
            max_running_requests=4,
            **options,
        )

    def answer(self, tokens: int = 1) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        reply = self.engine.generate(
            input_ids=PROMPT, sampling_params=sampling, return_logprob=True, lora_path=self._adapter
        )
        return reply["meta_info"]["output_token_logprobs"]

    def outputs(self) -> list[float]:
        self._idle()
        self.engine.flush_cache()  # A cached prefix would change the kernels' shapes, and so the last bits.
        outputs = self.answer(4)
        self._idle()
        return [logprob for logprob, *_ in outputs]

    def _idle(self) -> None:
        """SGLang refuses a flush, and so its own update, while the overlap scheduler still holds the last step."""
        time.sleep(0.3)

    def attach(self) -> str:
        if self._adapter:
            self._replace_adapter(POLICY)
        return super().attach()

    def load_adapter(self, folder: Path) -> None:
        name = next(self._names)
        self._loaded(name, self.engine.load_lora_adapter(name, str(folder)))

    def load_adapter_tensors(self, serialised: bytes, load_format: str | None) -> None:
        from sglang.srt.managers.io_struct import LoadLoRAAdapterFromTensorsReqInput

        request = LoadLoRAAdapterFromTensorsReqInput(
            lora_name=next(self._names),
            config_dict=lora_config(self._rank),
            serialized_named_tensors=[serialised],
            load_format=load_format,
        )
        load = self.engine.tokenizer_manager.load_lora_adapter_from_tensors(request)
        self._loaded(request.lora_name, self.engine.loop.run_until_complete(load))

    def _loaded(self, name: str, result: Any) -> None:
        if not result.success:
            raise RuntimeError(result.error_message)
        self._replace_adapter(name)

    def _replace_adapter(self, name: str) -> None:
        if self._adapter:
            self.engine.unload_lora_adapter(self._adapter)
        self._adapter = name

    def update_tensors(self, serialised: bytes, load_format: str | None, last: bool) -> None:
        from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput

        request = UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=[serialised], load_format=load_format, flush_cache=last
        )
        update = self.engine.tokenizer_manager.update_weights_from_tensor(request)
        done, message = self.engine.loop.run_until_complete(update)
        if not done:
            raise RuntimeError(message)

    def call(self, method: str) -> None:
        getattr(self.engine, method)()

    def close(self) -> None:
        super().close()
        self.engine.shutdown()
