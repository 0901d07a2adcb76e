"""vLLM's front end, as an `LLM`."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any

import vllm
from vllm.lora.request import LoRARequest

from benchmarks.cases import Case
from benchmarks.engines.base import POLICY, PROMPT, Engine

_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


class Vllm(Engine):
    def __init__(self, case: Case, folder: Path) -> None:
        methods, options = {row.method for row in case.rows}, {}
        if "vllm-ipc" in methods:
            os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # vLLM's own transfer pickles its handles.
            options["weight_transfer_config"] = {"backend": "ipc"}
        if case.lora_rank:
            options |= {"enable_lora": True, "max_lora_rank": case.lora_rank}
        if case.block_fp8:
            options["hf_overrides"] = {"quantization_config": _BLOCK_FP8}
        self._adapter, self._adapter_ids = None, itertools.count(1)
        case.shapes.config().save_pretrained(folder)
        self.engine = vllm.LLM(
            str(folder),
            load_format="seeded",
            model_loader_extra_config={
                "shapes": vars(case.shapes),
                "post_load_hook": case.post_load_hook,
                "block_fp8": case.block_fp8,
            },
            worker_extension_cls="benchmarks.engines.vllm_worker.Extension",
            dtype="bfloat16",
            quantization=case.quantization,
            enforce_eager=True,
            enable_sleep_mode=True,
            skip_tokenizer_init=True,
            max_model_len=256,
            max_num_batched_tokens=256,
            max_num_seqs=4,
            kv_cache_memory_bytes=256 << 20,
            gpu_memory_utilization=0.05,  # with the cache's size given, this is only what must be free at the start
            **options,
        )

    def answer(self) -> None:
        self._generate()

    def _generate(self, **options: Any) -> Any:
        sampling = vllm.SamplingParams(temperature=0, max_tokens=1, detokenize=False, **options)
        return self.engine.generate({"prompt_token_ids": PROMPT}, sampling, lora_request=self._adapter, use_tqdm=False)

    def outputs(self) -> list[float]:
        [reply] = self._generate(prompt_logprobs=0)
        return [found[token].logprob for token, found in zip(PROMPT[1:], reply.prompt_logprobs[1:], strict=True)]

    def checksums(self) -> list[float]:
        return self.in_worker("checksums")

    def attach(self) -> str:
        if self._adapter:
            self.engine.llm_engine.remove_lora(self._adapter.lora_int_id)
            self._adapter = LoRARequest(POLICY, 1, "omnictl")
        return super().attach()

    def load_adapter(self, folder: Path) -> None:
        old, number = self._adapter, next(self._adapter_ids)
        self._adapter = LoRARequest(f"own-{number}", number, str(folder))
        self.engine.llm_engine.add_lora(self._adapter)
        if old:
            self.engine.llm_engine.remove_lora(old.lora_int_id)

    def receive_from_verl(self, socket: str) -> None:
        self.in_worker("receive_from_verl", socket)
        self.engine.reset_prefix_cache()

    def call(self, method: str, *args: object) -> None:
        getattr(self.engine, method)(*args)

    def in_worker(self, method: str, *args: object) -> Any:
        return self.engine.collective_rpc(f"benchmark_{method}", args=args)[0]

    def trim(self) -> None:
        super().trim()
        self.in_worker("trim")

    def start_trace(self) -> None:
        self.in_worker("start_trace")
        super().start_trace()

    def stop_trace(self) -> dict[str, Any]:
        return super().stop_trace() | {"worker": self.in_worker("stop_trace")}

    def close(self) -> None:
        super().close()
        self.engine.llm_engine.engine_core.shutdown()
