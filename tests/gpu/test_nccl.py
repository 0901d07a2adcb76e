"""Real NCCL, between processes on one GPU that it takes for different hosts."""

import contextlib
import importlib.util
import os

import pytest
import torch

import omnictl
from omnictl.transport.nccl import Nccl
from tests import models
from tests.conformance import transfers
from tests.conformance.process import DEADLINE, eventually
from tests.helpers.toy import toy_process
from tests.system.network.actors import SIZE
from tests.system.network.hosts import Actor, Host, nccl_host
from tests.system.network.pairs import Member, PairTests
from tests.system.network.transfers import BetweenHostsTests, ValueTests, World

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def world():
    with World([Host()] * 4, "cuda", nccl_host) as made:
        yield made


class TestPair(PairTests):
    @pytest.fixture
    def member(self, world):
        return lambda _number: world.enter_context(Actor(Host(), Member, Nccl, "cuda:0", env=nccl_host()))


class TestBetweenHosts(BetweenHostsTests):
    transport = "nccl"


@pytest.mark.usefixtures("own_host")
class TestValues(ValueTests, transfers.TransferTests):
    """The ranks of an engine share a GPU and a host, so NCCL cannot relay between them."""

    device, transport, seeds = "cuda", "nccl", 2

    def engine(self, specs, ranks):
        return toy_process(specs, ranks, self.device, env={**os.environ, **nccl_host()})


def test_an_update_that_the_gpu_has_no_room_for_is_staged_on_the_host(world):
    [engine] = world.engines(1)
    engine.pretend_device_free(SIZE)
    trainer = world.trainer([engine])
    for seed in (1, 2):
        trainer.prepare(seed, transport="nccl")
        trainer.abort_pairs()
        trainer.commit()
        assert engine.serves(seed)


def test_gloo_reaches_a_gpu_and_doctor_tries_nccl(world):
    [engine] = world.engines(1)
    trainer = world.trainer([engine])
    for seed, budget in enumerate((None, None, SIZE // 8), 1):
        trainer.update(seed, transport="gloo", max_staging_bytes=budget)
        assert engine.serves(seed)
    for asked, chosen in (("nccl", "nccl"), ("auto", "cuda-ipc")):
        status, found = trainer.doctor("--json", "--transport", asked)
        assert (status, found["problems"], found["workers"][0]["transport"]) == (0, [], chosen)


@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
@pytest.mark.usefixtures("own_host")
def test_vllm_takes_weights_and_an_adapter_while_it_generates(tmp_path):
    from tests.engines.vllm.host import Host as Front
    from tests.engines.vllm.host import HostProcess
    from tests.engines.vllm.subject import ADAPTERS, Attached
    from tests.gpu import test_vllm as gpu

    with contextlib.ExitStack() as stack:
        process = stack.enter_context(HostProcess(tmp_path / "vllm.log", nccl_host(), fork=False))
        process.build("AsyncLLM", gpu.checkpoint("llama", "a"), **gpu.COMMON, **gpu.GRAPHS, **ADAPTERS)
        subject, cold = Attached(process.run(Front.attach), process), gpu.answer_of(process)
        eventually(subject.ready, "the replica to be ready")
        fleet = stack.enter_context(omnictl.connect(subject.address, timeout=DEADLINE))

        def error(reference, adapter=None):
            tokens, logprobs, _ = process.run(Front.generate, gpu.SHORT_PROMPT, 8, adapter)[0]
            return models.logprob_error(reference, gpu.SHORT_PROMPT, tokens, logprobs)

        for budget in (None, 16 << 20):
            with fleet.prepare(gpu.on_device("llama", "b"), transport="nccl", max_staging_bytes=budget) as update:
                assert gpu.answer_of(process) == cold
                assert update.commit().transport == "nccl"
            assert error(gpu.reference("llama", "b")) < gpu.TOLERANCE < error(gpu.reference("llama", "a"))
            fleet.update_weights(gpu.on_device("llama", "a"), transport="nccl", max_staging_bytes=budget)
            assert gpu.answer_of(process) == cold
        adapted = models.with_adapter(gpu.reference("llama", "a"), models.lora_config("llama", "x"), seed=0, std=0.02)
        assert fleet.add_lora("policy", adapted, transport="nccl").transport == "nccl"
        assert error(adapted, "policy") < gpu.TOLERANCE < error(adapted)
