"""A user's own stages: an entry that also takes sessions, and a Llama on a `ModelWorker`."""

import json
import os
import time

import torch

from tests import models
from tests.engines.sglang_omni.subject import ADAPTERS, ENGINE


def entry():
    from sglang_omni.scheduling.session import SessionHooks, SessionScheduler

    class Hooks(SessionHooks):
        def open(self, session_identity, request):
            pass

        def close(self, session_identity):
            pass

    return SessionScheduler(Hooks(), compute_fn=lambda payload: payload)


def llama(checkpoint, name, gpu_id=None, tp_rank=0, tp_size=1, nccl_port=None):
    """The stage "scout" answers with two tokens. The stage "policy" passes those on as the text of its own answer."""
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang_omni.model_runner.base import ModelRunner
    from sglang_omni.proto.request import StagePayload
    from sglang_omni.scheduling.bootstrap import create_sglang_infrastructure
    from sglang_omni.scheduling.omni_scheduler import OmniScheduler
    from sglang_omni.scheduling.sglang_backend import SGLangOutputProcessor, build_sglang_server_args
    from sglang_omni.scheduling.sglang_backend.request_data import SGLangARRequestData
    from sglang_testcpu import repack

    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] += name
    repack.register()
    options = {}
    if name == "policy":
        options = {**ADAPTERS, "lora_target_modules": models.ATTENTION + models.MLP, "quantization": "repack"}
    args = build_sglang_server_args(checkpoint, 1024, tp_size=tp_size, enable_torch_compile=False, **ENGINE, **options)
    worker, *pools, config = create_sglang_infrastructure(args, tp_rank, tp_rank=tp_rank, nccl_port=nccl_port)

    def request(payload):
        prompt, tokens = payload.request.inputs, payload.request.params["max_new_tokens"] if name == "policy" else 2
        params = SamplingParams(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        params.normalize(tokenizer=None)
        req = Req(payload.request_id, "", list(prompt), params, vocab_size=config.vocab_size)
        return SGLangARRequestData(req=req, stage_payload=payload, input_ids=torch.tensor(prompt), return_logprob=True)

    def result(data):
        payload, steps = data.stage_payload, data.output_token_logprobs
        answer = {
            "output_token_logprobs": steps,
            "weight_version": data.weight_version,
            "usage": {"completion_tokens": len(steps)},
            "text": json.dumps(payload.data.get("output_token_logprobs")),
        }
        return StagePayload(payload.request_id, payload.request, answer)

    runner = ModelRunner(worker, SGLangOutputProcessor())
    scheduler = OmniScheduler(
        worker, *pools, args, config, request_builder=request, result_adapter=result, model_runner=runner
    )
    if tp_rank:  # A stage reports ready just before its loop starts. Here omnictl's first message falls in between.
        start = scheduler.start
        scheduler.start = lambda: (time.sleep(5), start())
    return scheduler
