"""SGLang with its own kernels, CUDA graphs and the overlap scheduler.

Each class has its own engine, so `pytest -n 8 --dist loadscope` starts them side by side.
"""

import contextlib
import functools
import importlib.util
import uuid

import pytest
import torch
from safetensors.torch import load_file

import omnictl
from tests import models
from tests.conformance import SharedEngine, Traffic, eventually
from tests.conformance.base import Fleet
from tests.engines.sglang.subject import ADAPTERS, GPU, Sglang, completion, gpu_environment, launch
from tests.helpers import fp8_checkpoints
from tests.system.network.hosts import nccl_host

DEVICE = "cuda"
TRANSPORT = "cuda-ipc"
pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("sglang")), reason="needs a GPU and SGLang"
)

LORA = {**ADAPTERS, "lora_target_modules": models.ATTENTION + models.MLP}
#: Each token takes 1 KiB.
KV_TOKENS = 8 << 20


def deepseek_config():
    from transformers import DeepseekV3Config

    return DeepseekV3Config(
        **{"vocab_size": models.VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 1024},
        **{"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128, "initializer_range": 0.1},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
        **{"topk_method": "noaux_tc", "moe_layer_freq": 1, "scoring_func": "sigmoid"},
    )


def checkpoint(kind, weights):
    """Wider than the CPU tests' models, for the kernels' sake, and exact in bf16."""
    if kind.startswith("fp8-"):
        return fp8_checkpoints.quantised(checkpoint(kind.removeprefix("fp8-"), weights))

    def build(folder):
        from transformers import AutoModelForCausalLM

        config = deepseek_config() if kind == "deepseek" else models.config(kind)
        config.update({"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "moe_intermediate_size": 128})
        if kind == "moe":  # With every expert in use, bf16 cannot tip the routing.
            config.num_experts_per_tok = config.num_experts
        torch.manual_seed("ab".index(weights))
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        models.save_tokenizer(folder)

    return models.cached(f"{kind}-{weights}", build, __file__)


@functools.cache
def reference(kind, weights, adapter=None):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint(kind, weights), dtype=torch.float32).eval()
    return models.with_adapter(model, models.lora_config(kind, adapter), "xy".index(adapter)) if adapter else model


class OnGpu(Sglang):
    #: For bf16 against fp32. Other weights, or another adapter, are off by more than 1.
    tolerance = 0.4
    answer_tokens = 8

    def expected(self, weights, adapter=None):
        return reference(self.kind, weights, adapter)

    def checkpoint(self, weights):
        return checkpoint(self.kind, weights)

    def tensors(self, weights):
        return {name: tensor.to(DEVICE) for name, tensor in super().tensors(weights).items()}

    def add(self, fleet, adapter):
        from peft import get_peft_model_state_dict

        model = reference(self.kind, "a", adapter)
        tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
        tensors = {name: tensor.to(DEVICE) for name, tensor in tensors.items()}
        return fleet.add_lora("policy", tensors, config=model.peft_config["default"])

    def cold_answer(self):
        """Under a new key nothing is cached, so the same weights give the same bits."""
        return completion(self.post(self.answer_tokens, extra_key=uuid.uuid4().hex))[:2]


@contextlib.contextmanager
def running(tmp_path_factory, kind="llama", weights="a", **options):
    """Gives an engine that may still be starting."""
    folder = tmp_path_factory.mktemp("sglang")
    options = {**GPU, "model_path": checkpoint(kind, weights), **options}
    subject = launch(folder, kind, options, env={**gpu_environment(folder), **nccl_host()}, subject=OnGpu)
    with subject.process:
        yield subject


@pytest.fixture(scope="class")
def subject(request, tmp_path_factory):
    with running(tmp_path_factory, **request.cls.options()) as subject:
        subject.expected("a"), subject.expected("b")
        subject.process.wait_until(subject.ready)
        yield subject


class Generating(SharedEngine):
    def test_weights_arrive_over_cuda_ipc_while_the_engine_generates(self, subject, fleet):
        assert fleet.call("settings")[0].value["overlap"]
        assert fleet.call("graph_runner")[0].value["kind"] == "DecodeCudaGraphRunner"
        first = subject.cold_answer()
        assert not subject.matches(subject.check("a"), "b")
        sources = {weights: subject.tensors(weights) for weights in "ab"}
        weights_of = {subject.status().header.version: "a"}
        with Traffic(subject.slow_answer, threads=4) as traffic:
            for weights, mode in zip("baba", ["drain", "drain", "abort", "drain"], strict=True):
                traffic.wait_for_a_new_request()
                report = fleet.update_weights(sources[weights], in_flight=mode)
                weights_of[report.version] = weights
        assert report.transport == TRANSPORT
        assert report.replayed_bytes >= 0.95 * (report.replayed_bytes + report.reloaded_bytes)
        assert len({subject.label(answer) for answer in traffic.answers}) >= 4
        for answer in traffic.answers:
            assert subject.distance(answer, subject.expected(weights_of[subject.label(answer)])) <= subject.tolerance

        with Traffic(subject.slow_answer, threads=4):
            for weights in "ba":
                eventually(lambda: subject.status().running_requests, "a request to start")
                fleet.update_weights(sources[weights], in_flight="keep")
                subject.check(weights)
        assert subject.cold_answer() == first


class Recapturing(SharedEngine):
    def test_graphs_are_captured_again_only_on_request(self, subject, fleet):
        fleet.call("graph_runner")
        fleet.update_weights(subject.tensors("b"))
        assert fleet.call("graph_runner")[0].value == {"kind": "DecodeCudaGraphRunner", "marked": True}
        if "sleep" not in subject.lacks:
            fleet.sleep(tags=["kv_cache"])
        fleet.update_weights(subject.tensors("a"), engine_options={"recapture_cuda_graph": True})
        if "sleep" not in subject.lacks:
            fleet.wake()
        assert fleet.call("graph_runner")[0].value == {"kind": "DecodeCudaGraphRunner", "marked": False}
        subject.check("a")


class TestDense(Recapturing, Generating):
    options = staticmethod(lambda: LORA)

    def test_an_adapter_is_swapped_over_cuda_ipc_while_the_engine_generates(self, subject, fleet):
        assert subject.add(fleet, "x").transport == TRANSPORT
        with Traffic(lambda: subject.answer("policy"), threads=4) as traffic:
            for adapter in "yxyx":
                traffic.wait_for_a_new_request()
                subject.add(fleet, adapter)
        found = {tuple(one for one in "xy" if subject.matches(answer, "a", one)) for answer in traffic.answers}
        assert found == {("x",), ("y",)}
        for weights in "ba":
            fleet.update_weights(subject.tensors(weights))
            subject.check(weights, "x", "policy")
            subject.check(weights)


@pytest.mark.usefixtures("own_host")
class TestNccl(SharedEngine):
    options = staticmethod(lambda: LORA)

    def test_weights_and_an_adapter(self, subject, fleet, monkeypatch):
        monkeypatch.setenv("NCCL_CUMEM_ENABLE", "0")  # As SGLang sets it for itself.
        first = subject.cold_answer()
        remote = Fleet(fleet.client, "", "nccl")
        assert subject.add(remote, "x").transport == "nccl"
        for weights in "ba":
            assert remote.update_weights(subject.tensors(weights)).transport == "nccl"
            subject.check(weights, "x", "policy")
            subject.check(weights)
        assert subject.cold_answer() == first


class TestPrefillGraphs(Generating):
    options = staticmethod(lambda: {"disable_prefill_cuda_graph": False})


class TestExperts(Generating):
    options = staticmethod(lambda: {"kind": "moe"})


class TestOnlineFp8:
    options = staticmethod(lambda: {"quantization": "fp8"})

    def sources(self, subject):
        return [(weights, subject.tensors(weights)) for weights in "baba"]

    def send(self, fleet, tensors):
        return fleet.update_weights(tensors)

    def test_an_update_equals_a_cold_start_bit_for_bit(self, tmp_path_factory):
        with contextlib.ExitStack() as stack:
            cold = {
                weights: stack.enter_context(running(tmp_path_factory, weights=weights, **self.options()))
                for weights in "ab"
            }
            for subject in cold.values():
                subject.process.wait_until(subject.ready)
            expected = {weights: subject.cold_answer() for weights, subject in cold.items()}
            assert expected["a"] != expected["b"]
            subject = cold["a"]
            with omnictl.connect(subject.address, timeout=120) as fleet:
                for weights, tensors in self.sources(subject):
                    assert self.send(fleet, tensors).reloaded_bytes
                    assert subject.cold_answer() == expected[weights]


class TestFp8Checkpoint(TestOnlineFp8):
    """Of Qwen3-MoE, since SGLang's own Llama loader drops these scales. It takes bf16 too."""

    options = staticmethod(lambda: {"kind": "fp8-moe"})

    def sources(self, subject):
        yield from super().sources(subject)
        for weights in "ba":
            yield weights, load_file(checkpoint("moe", weights) / "model.safetensors", device=DEVICE)


class TestLatentAttention(TestOnlineFp8):
    """DeepSeek-V3's loader joins two projections on the GPU. Each is larger than a bucket here."""

    options = staticmethod(lambda: {"kind": "deepseek"})

    def send(self, fleet, tensors):
        return fleet.update_weights(iter(tensors.items()), max_staging_bytes=100_000)


class TestDraft(SharedEngine):
    @staticmethod
    def options():
        return {
            "speculative_algorithm": "STANDALONE",
            "speculative_draft_model_path": checkpoint("llama", "a"),
            "speculative_num_steps": 2,
            "speculative_eagle_topk": 1,
            "speculative_num_draft_tokens": 3,
        }

    def test_a_draft_is_updated_with_its_target(self, subject, fleet):
        for weights in "ba":
            fleet.update_weights(subject.tensors(weights))
            reply = subject.post(32)
            assert subject.matches(completion(reply), weights)
            assert reply["meta_info"]["spec_accept_rate"] >= 0.2  # A stale draft guesses next to no token.


class TestSleep(Recapturing):
    options = staticmethod(lambda: {**LORA, "enable_memory_saver": True, "max_total_tokens": KV_TOKENS})

    def test_a_sleep_waits_for_a_gpu_that_is_behind(self, subject, fleet):
        before = subject.cold_answer()
        fleet.call("delay_saving_buffers")
        fleet.sleep(level=1)
        fleet.wake()
        assert subject.cold_answer() == before

    def test_sleep_frees_memory_and_the_colocated_cycle_keeps_the_adapter(self, subject, fleet):
        subject.add(fleet, "x")
        fleet.update_weights(subject.tensors("b"))
        subject.check("b", "x", "policy")
        free = torch.cuda.mem_get_info()[0]
        fleet.sleep(level=1)
        assert torch.cuda.mem_get_info()[0] - free >= 0.75 * KV_TOKENS * 1024  # Other engines move the figure a little.
        fleet.wake()
        subject.check("b", "x", "policy")
        for weights in "aba":
            fleet.sleep(level=2)
            fleet.wake(tags=["weights"])
            fleet.update_weights(subject.tensors(weights))
            fleet.wake()
            subject.check(weights)
            subject.check(weights, "x", "policy")
