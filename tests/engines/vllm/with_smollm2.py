"""test_serve.py's test of preemption, on a real model: SmolLM2-135M-Instruct. It is slow, so it runs only by name."""

import copy

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

import omnictl
from tests.engines.vllm.preemption import push_under_preemption
from tests.engines.vllm.subject import attached


def preemptions(host):
    from vllm.v1.metrics.reader import get_metrics_snapshot

    return sum(metric.value for metric in get_metrics_snapshot() if metric.name == "vllm:num_preemptions")


def test_every_answer_belongs_to_one_version_though_requests_are_preempted(tmp_path):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    a = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    b, noise = copy.deepcopy(a), torch.Generator().manual_seed(0)
    for parameter in b.parameters():
        parameter.data.mul_(1 + 0.1 * torch.randn(parameter.shape, generator=noise))
    both = {"a": a, "b": b}
    # Three requests fit the three free blocks until each needs a second one.
    options = {"model": folder, "max_model_len": 64, "num_gpu_blocks_override": 4}
    with attached(tmp_path, "AsyncLLM", **options) as subject, omnictl.connect(subject.address) as fleet:
        sizes = {"prompt_tokens": 30, "new_tokens": 6, "threads": 3}
        push_under_preemption(subject, fleet, both, both, lambda: subject.process.run(preemptions), **sizes)
        assert fleet.verify(a).ok
