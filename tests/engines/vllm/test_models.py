"""Models and layouts that each need something of their own. Every test starts a small engine."""

import shutil

import PIL.Image
import pytest
import torch
from safetensors.torch import save_file

from tests import models
from tests.conformance import Traffic, eventually
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.engines.vllm import architectures
from tests.engines.vllm.host import Host, HostProcess
from tests.engines.vllm.subject import ADAPTERS, IN_PROCESS, connected


def test_a_repeated_image_never_meets_the_old_encoders_output(tmp_path):
    noise = torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    image = PIL.Image.fromarray(noise.numpy())
    tokens = [architectures.IMAGE_TOKEN, *(min(token, 254) for token in models.PROMPT[:40])]
    prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": image}}

    def answer(process):
        return process.run(Host.generate, prompt, 4)[0][1]

    with HostProcess(tmp_path / "cold.log") as cold:
        expected = {"b": answer(cold.build("LLM", architectures.llava("b")))}
    with connected(tmp_path, "LLM", model=architectures.llava("a")) as (subject, fleet):
        expected["a"] = answer(subject.process)
        assert expected["a"] != pytest.approx(expected["b"], abs=0.01)
        for weights in "bab":
            fleet.update_weights(str(architectures.llava(weights)))
            assert answer(subject.process) == pytest.approx(expected[weights], abs=1e-4)


def test_an_in_process_engine_whose_checkpoint_repeats_its_tied_head(tmp_path):
    folder = shutil.copytree(models.checkpoint("tied", "a"), tmp_path / "model")
    saved = models.tensors("tied", "a")
    save_file({**saved, "lm_head.weight": saved["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    with connected(tmp_path, "LLM", "tied", model=folder, env=IN_PROCESS) as (subject, fleet):
        for mode in ("drain", "keep", "abort"):
            with Traffic(subject.slow_answer, threads=1):
                for weights, source in (("b", subject.tensors("b")), ("a", subject.module("a").state_dict())):
                    eventually(lambda: subject.status().running_requests, "a request to start")
                    fleet.update_weights(source, in_flight=mode)
                    subject.check(weights)


def test_pipeline_ranks_each_take_their_layers_of_weights_and_adapters(tmp_path):
    with connected(tmp_path, "LLM", pipeline_parallel_size=2, **ADAPTERS) as (subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        for weights in "ba":
            fleet.update_weights(subject.tensors(weights))
            subject.check(weights)
            subject.check(weights, "x", "policy")


async def embed(host):
    from vllm import PoolingParams

    outputs = host.llm.encode({"prompt_token_ids": models.PROMPT}, PoolingParams(task="embed"), "embedding")
    return [output async for output in outputs][-1].outputs.data.tolist()


def test_an_embedding_request_waits_at_the_gate_too(tmp_path):
    with connected(tmp_path, "AsyncLLM", runner="pooling") as (subject, fleet):
        subject.process.run(embed)
        fleet.pause()
        request = in_background(subject.process.run, embed)
        eventually(lambda: subject.status().waiting_requests == 1, "the request to reach the gate")
        fleet.update_weights(subject.tensors("b"))
        fleet.resume()
        last = subject.expected("b").model(torch.tensor([models.PROMPT])).last_hidden_state[0, -1]
        assert request.result(DEADLINE) == pytest.approx((last / last.norm()).tolist(), abs=1e-4)
        eventually(lambda: subject.status().running_requests == 0, "the request's ticket to close")
