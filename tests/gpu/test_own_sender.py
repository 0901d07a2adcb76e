"""vLLM's own trainer-side sender, unmodified, updates an engine under `omnictl launch` while requests flow."""

import importlib.util

import pytest
import torch

import omnictl
from tests import models
from tests.conformance import Traffic, free_port
from tests.conformance.process import DEADLINE
from tests.engines.vllm.subject import Served, launch
from tests.helpers import families
from tests.system.network.hosts import nccl_host

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or importlib.util.find_spec("vllm") is None, reason="needs a GPU and vLLM"
)

#: bf16 against fp32. The other weights are off by more than 1.
TOLERANCE = 0.3


@pytest.mark.usefixtures("own_host")
def test_its_nccl_group_gives_no_mixed_answer(tmp_path):
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    flags = ["--dtype", "bfloat16", "--gpu-memory-utilization", 0.02, "--weight-transfer-config", '{"backend": "nccl"}']
    env = {**nccl_host(), "VLLM_SERVER_DEV_MODE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    process, address, url = launch(tmp_path, families.checkpoint("qwen3", "a"), flags, env=env)
    subject, judges = Served(address, process, "qwen3", url), {name: families.module("qwen3", name) for name in "ab"}
    trainer = families.module("qwen3", "a", torch.bfloat16).cuda()
    with process, omnictl.connect(address, timeout=DEADLINE) as fleet:
        process.wait_until(subject.ready)
        group = NCCLTrainerInitInfo(master_address="127.0.0.1", master_port=free_port(), world_size=2, rank=0)
        client = HTTPVLLMWeightSyncClient(url)
        sender = WeightTransferTrainerFactory.trainer_init(group, client=client, source=ModuleSource(trainer))
        if sender.model_update_group.disabled:  # vLLM 0.32 would go on, and send nothing.
            pytest.skip("vLLM cannot load this machine's NCCL")
        with Traffic(subject.slow_answer) as traffic:
            for weights in "bab":
                traffic.wait_for_a_new_request()
                trainer.load_state_dict(judges[weights].state_dict())
                sender.send_weights()
            traffic.wait_for_a_new_request()
        assert [(past.kind, past.version) for past in fleet.history()] == [("engine", version) for version in (1, 2, 3)]
        assert fleet.verify(trainer).ok
    assert {subject.label(answer) for answer in traffic.answers} == {0, 1, 2, 3}
    for answer in traffic.answers:
        judge = judges["ab"[subject.label(answer) % 2]]
        assert models.logprob_error(judge, subject.prompt, answer.tokens, answer.logprobs) < TOLERANCE
