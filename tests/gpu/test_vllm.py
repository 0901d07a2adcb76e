"""vLLM with its own kernels and CUDA graphs takes weights over CUDA IPC, and then equals a cold load."""

import contextlib
import gc
import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file

import omnictl
from omnictl.transport import cuda, cuda_ipc
from omnictl.v1.offer_pb2 import Buffer, CudaMemory
from tests import models
from tests.conformance import Traffic, eventually, refusal
from tests.conformance.base import assert_not_serving, in_background
from tests.conformance.process import DEADLINE
from tests.engines.vllm.host import Host, HostProcess
from tests.engines.vllm.subject import ADAPTERS, Attached
from tests.helpers import fp8_checkpoints
from tests.system.generated.clients import python_client_without_protoc
from tests.system.generated.offers import Client, refused
from tests.system.network.hosts import nccl_host

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or importlib.util.find_spec("vllm") is None, reason="needs a GPU and vLLM"
)

DEVICE, TRANSPORT = "cuda", "cuda-ipc"
KV_BYTES = 512 << 20
LONG_ANSWER = 1000
COMMON = {
    **{"dtype": "bfloat16", "enforce_eager": False, "max_model_len": 2048, "max_num_seqs": 4},
    **{"kv_cache_memory_bytes": KV_BYTES, "gpu_memory_utilization": 0.05, "skip_tokenizer_init": True},
}
GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
#: Each engine's model and options. "compiled" has vLLM's defaults.
ENGINES = {
    "dense": ("llama", {**GRAPHS, **ADAPTERS, "enable_sleep_mode": True}),
    "compiled": ("llama", {}),
    "moe": ("moe", GRAPHS),
    "fp8": ("llama", {**GRAPHS, "quantization": "fp8", "enable_sleep_mode": True}),
    "fp8-checkpoint": ("fp8-llama", GRAPHS),
    "fp8-moe-checkpoint": ("fp8-moe", GRAPHS),
    "fp8-moe": ("moe", {**GRAPHS, "quantization": "fp8"}),
}
#: Shorter than a block of the prefix cache, so that a repeat runs the same kernels and gives the same bits.
SHORT_PROMPT = models.PROMPT[:12]
#: bf16 against transformers in fp32. Other weights, or another adapter, are off by more than 0.5.
TOLERANCE = 0.12


def checkpoint(kind, weights):
    if kind.startswith("fp8-"):
        return fp8_checkpoints.quantised(checkpoint(kind.removeprefix("fp8-"), weights))

    def build(folder):
        torch.manual_seed("ab".index(weights))
        config = models.config(kind)
        config.update({"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "head_dim": 64})
        config.update({"moe_intermediate_size": 256, "max_position_embeddings": 2048, "initializer_range": 0.03})
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        models.save_tokenizer(folder)

    return models.cached(f"gpu-{kind}-{weights}", build, __file__)


def reference(kind, weights):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint(kind, weights), dtype=torch.float32).eval()


def on_device(kind, weights):
    return load_file(checkpoint(kind, weights) / "model.safetensors", device=DEVICE)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def graph_replays(worker):
    """How many CUDA graphs this worker has replayed since the first call."""
    if not hasattr(worker, "replays"):
        worker.replays, replay = 0, torch.cuda.CUDAGraph.replay

        def counted(graph):
            worker.replays += 1
            replay(graph)

        torch.cuda.CUDAGraph.replay = counted
    return worker.replays


class Running(NamedTuple):
    subject: Attached
    kind: str
    #: What an engine that started from each of the weights answers.
    cold: dict

    def answer(self):
        return answer_of(self.subject.process)

    def connect(self, **options):
        return omnictl.connect(self.subject.address, timeout=DEADLINE, **options)


def answer_of(process):
    return process.run(Host.generate, SHORT_PROMPT, 8)[0][:2]


@pytest.fixture(scope="module")
def starting(request, tmp_path_factory):
    """Each engine that the chosen tests name, on weights "a", and its twin on "b", all started side by side."""
    logs = tmp_path_factory.mktemp("vllm")
    names = {item.callspec.params["name"] for item in request.session.items if item.path == request.path}

    def start(name, weights, process):
        process.build("AsyncLLM", folders[name, weights], **{**COMMON, **ENGINES[name][1]})
        return process, answer_of(process)

    folders = {(name, weights): checkpoint(ENGINES[name][0], weights) for name in names for weights in "ab"}
    with ThreadPoolExecutor(len(folders)) as pool, contextlib.ExitStack() as stack:
        # A process that has touched CUDA cannot fork.
        opened = {
            (name, weights): pool.submit(HostProcess, logs / f"{name}-{weights}.log", nccl_host(), fork=False)
            for name, weights in folders
        }
        processes = {key: stack.enter_context(process.result()) for key, process in opened.items()}
        yield {key: pool.submit(start, *key, process) for key, process in processes.items()}


@pytest.fixture(scope="module")
def running(starting):
    engines = {}

    def get(name):
        if name not in engines:
            (process, a), (_, b) = (starting[name, weights].result() for weights in "ab")
            subject = Attached(process.run(Host.attach, methods=[f"{__name__}:graph_replays"]), process)
            eventually(subject.ready, "the replica to be ready")
            assert a != b
            engines[name] = Running(subject, ENGINES[name][0], {"a": a, "b": b})
        return engines[name]

    return get


@pytest.mark.parametrize("resident", [False, True], ids=["lent", "resident"])
@pytest.mark.parametrize("name", ENGINES)
def test_each_update_equals_a_cold_load_bit_for_bit(running, name, resident):
    engine = running(name)
    tensors = on_device(engine.kind, "a")
    with engine.connect(resident=resident) as fleet:
        [before] = fleet.call("graph_replays")
        for weights in "baba":
            if resident:
                for key, tensor in on_device(engine.kind, weights).items():
                    tensors[key].copy_(tensor)
            else:
                tensors = on_device(engine.kind, weights)
            report = fleet.update_weights(tensors)
            assert report.transport == TRANSPORT
            assert engine.answer() == engine.cold[weights]
        assert fleet.verify(tensors).ok
        [after] = fleet.call("graph_replays")
    share = report.replayed_bytes / (report.replayed_bytes + report.reloaded_bytes)
    assert share < 0.1 if "fp8" in name else share >= 0.95
    assert after.value > before.value


@pytest.mark.parametrize("name", ["dense", "moe", "fp8"])
def test_a_trainers_fp32_module_and_a_stream_equal_a_cold_load(running, name):
    engine = running(name)
    with engine.connect() as fleet:
        fleet.update_weights(reference(engine.kind, "b").to(DEVICE))
        assert engine.answer() == engine.cold["b"]
        fleet.update_weights(iter(on_device(engine.kind, "a").items()), max_staging_bytes=4 << 20)
        assert engine.answer() == engine.cold["a"]


@pytest.mark.parametrize("name", ["fp8", "fp8-moe", "fp8-moe-checkpoint"])
def test_a_rollback_also_returns_the_scales_that_a_kernel_holds(running, name):
    engine = running(name)
    with engine.connect() as fleet:
        fleet.update_weights(on_device(engine.kind, "a"))
        fleet.update_weights(on_device(engine.kind, "b"), keep_previous=True)
        assert engine.answer() == engine.cold["b"]
        fleet.rollback()
    assert engine.answer() == engine.cold["a"]


@pytest.mark.parametrize("name", ["fp8"])
def test_part_of_a_quantised_layer_is_refused(running, name):
    engine = running(name)
    with engine.connect() as fleet:
        fleet.update_weights(on_device("llama", "a"))
        with refusal("MISSING_TENSOR"):
            fleet.update_weights({k: v for k, v in on_device("llama", "b").items() if "q_proj" in k}, partial=True)
    assert engine.answer() == engine.cold["a"]


@pytest.mark.parametrize("name", ["fp8-checkpoint", "fp8-moe-checkpoint"])
def test_a_quantised_checkpoint_takes_quantised_tensors_only_with_their_scales(running, name):
    engine = running(name)
    with engine.connect() as fleet:
        fleet.update_weights(iter(on_device(engine.kind, "b").items()), max_staging_bytes=4 << 20)
        assert engine.answer() == engine.cold["b"]
        fleet.update_weights(omnictl.OnEngine(checkpoint(engine.kind, "a")))
        with refusal("MISSING_TENSOR"):
            unscaled = {key: tensor for key, tensor in on_device(engine.kind, "b").items() if "scale" not in key}
            fleet.update_weights(unscaled, partial=True)
    assert engine.answer() == engine.cold["a"]


@pytest.mark.usefixtures("own_host")
@pytest.mark.parametrize("transport", [TRANSPORT, "nccl"])
@pytest.mark.parametrize("name", ["fp8-checkpoint", "fp8-moe-checkpoint"])
def test_block_fp8_that_is_fed_bf16_equals_a_cold_start_from_compressed_tensors(running, name, transport):
    engine = running(name)
    kind = engine.kind.removeprefix("fp8-")
    sources = [
        ("b", on_device(kind, "b"), None),
        ("a", iter(on_device(kind, "a").items()), 16 << 20),
        ("b", reference(kind, "b").to(DEVICE), 16 << 20),
        ("a", on_device(kind, "a"), None),
    ]
    with engine.connect() as fleet:
        for weights, source, budget in sources:
            report = fleet.update_weights(source, transport=transport, max_staging_bytes=budget)
            assert report.transport == transport
            assert engine.answer() == engine.cold[weights]
            assert fleet.verify(on_device(engine.kind, weights)).ok
        assert report.wire_bytes < 0.55 * sum(tensor.nbytes for tensor in source.values())
        assert fleet.verify(source).ok
        assert not fleet.verify(on_device(kind, "b")).ok


@pytest.mark.parametrize("mode", ["drain", "keep", "abort"])
@pytest.mark.parametrize("name", ["dense"])
def test_an_update_in_the_middle_of_generating(running, name, mode):
    engine, length = running(name), LONG_ANSWER
    subject, judges = engine.subject, {weights: reference("llama", weights) for weights in "ab"}
    with engine.connect() as fleet:
        old = fleet.update_weights(on_device("llama", "a")).version
        with fleet.prepare(on_device("llama", "b"), in_flight=mode) as update:
            [before] = fleet.call("graph_replays")
            request = in_background(subject.generate, models.PROMPT, length, None)
            eventually(lambda: fleet.call("graph_replays")[0].value > before.value + 4, "decoding", interval=0)
            update.commit()
        # This prompt fills blocks of the prefix cache, which the old request has published.
        fresh, caught = subject.generate(models.PROMPT, 8, None), request.result(DEADLINE)

    assert models.logprob_error(judges["b"], models.PROMPT, *fresh[:2]) <= TOLERANCE
    assert models.logprob_error(judges["a"], models.PROMPT, *fresh[:2]) > 2 * TOLERANCE
    assert engine.answer() == engine.cold["b"]
    assert caught.version == (f"{old},{old + 1}" if mode == "keep" else str(old))
    assert (len(caught.tokens) < length) == (mode == "abort")
    if mode != "keep":
        assert models.logprob_error(judges["a"], models.PROMPT, *caught[:2]) <= TOLERANCE


def adapted(weights, adapter):
    config, seed = models.lora_config("llama", adapter), "xy".index(adapter)
    return models.with_adapter(reference("llama", weights), config, seed, std=0.04)


def error_of(answer, judge):
    return models.logprob_error(judge, SHORT_PROMPT, answer.tokens, answer.logprobs)


@pytest.mark.parametrize("name", ["dense"])
def test_every_answer_is_wholly_old_or_wholly_new_through_adapter_swaps(running, name):
    engine = running(name)
    judges = {adapter: adapted("a", adapter) for adapter in "xy"}
    sources = {adapter: adapted("a", adapter).to(DEVICE) for adapter in "xy"}
    with engine.connect() as fleet:
        fleet.update_weights(on_device("llama", "a"))
        fleet.add_lora("policy", sources["x"])
        with Traffic(lambda: engine.subject.generate(SHORT_PROMPT, 32, "policy")) as traffic:
            for adapter in "yx" * 3:
                fleet.add_lora("policy", sources[adapter])
                traffic.wait_for_a_new_request()
        fleet.remove_lora("policy")
    distinct = {tuple(answer.logprobs): answer for answer in traffic.answers}.values()
    found = {tuple(one for one in "xy" if error_of(answer, judges[one]) <= TOLERANCE) for answer in distinct}
    assert found == {("x",), ("y",)}
    assert engine.answer() == engine.cold["a"]


@pytest.mark.parametrize("name", ["dense"])
def test_a_generated_client_lends_cuda_memory(running, name, tmp_path):
    engine, send = running(name), python_client_without_protoc(tmp_path / "stubs")
    for weights, adapter in ("bx", "ay"):
        send(engine.subject.address, "cuda", checkpoint("llama", weights))
        assert engine.answer() == engine.cold[weights]
        judge = adapted(weights, adapter)
        judge.save_pretrained(tmp_path / adapter)
        send(engine.subject.address, "cuda", tmp_path / adapter, "generated")
        assert error_of(engine.subject.generate(SHORT_PROMPT, 8, "generated"), judge) <= TOLERANCE
    with engine.connect() as fleet:
        fleet.remove_lora("generated")


@pytest.mark.parametrize("name", ["dense"])
def test_a_generated_clients_wrong_handle_or_size_is_refused(running, name, tmp_path):
    engine, small = running(name), cuda.allocate(2 << 20, torch.device("cuda", 0))
    before = engine.answer()
    with Client(engine.subject.address) as client:
        offer = client.offer(load_file(checkpoint("llama", "b") / "model.safetensors"), tmp_path / "tensors")
        for handle in (bytes(64), cuda_ipc.export(small)):
            offer.buffers[0].CopyFrom(Buffer(cuda=CudaMemory(ipc_handle=handle, size=1 << 30)))
            with refused("INVALID_ARGUMENT", "cannot map buffer 0"):
                client.send(offer)
    assert engine.answer() == before


@pytest.mark.parametrize(("name", "resident"), [("dense", False), ("dense", True), ("fp8", False)])
def test_the_colocated_cycle_really_frees_the_memory(starting, running, name, resident):
    engine = running(name)
    for other in starting.values():
        other.exception()  # Free memory is the whole GPU's, so no engine may still be starting.
    size = os.path.getsize(checkpoint("llama", "a") / "model.safetensors") // (2 if name == "fp8" else 1)
    with engine.connect(resident=resident) as fleet:
        if name == "dense":
            fleet.add_lora("policy", adapted("a", "x"))
            engine.subject.generate(SHORT_PROMPT, 8, "policy")
        for weights in "ba":
            awake = free_memory()
            fleet.sleep(level=2)
            asleep = free_memory()
            assert asleep - awake >= 0.9 * (KV_BYTES + size)
            fleet.wake(tags=["weights"])
            assert 0.9 * size <= asleep - free_memory() < KV_BYTES
            assert_not_serving(engine.subject)

            tensors = on_device("llama", weights)
            fleet.update_weights(tensors)
            lent = free_memory()
            del tensors
            assert resident or free_memory() - lent >= 0.8 * size
            fleet.wake()
            assert engine.answer() == engine.cold[weights]
            if name == "dense":
                assert error_of(engine.subject.generate(SHORT_PROMPT, 8, "policy"), adapted(weights, "x")) <= TOLERANCE
        fleet.sleep(level=1)
        fleet.wake()
        assert engine.answer() == engine.cold["a"]
        if name == "dense":
            fleet.remove_lora("policy")
