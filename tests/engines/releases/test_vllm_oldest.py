"""What only the oldest vLLM can show. The newest has no speculative decoding on a CPU without Triton."""

import torch

from tests import models
from tests.conformance import refusal
from tests.engines.vllm.host import Host, HostProcess
from tests.engines.vllm.parameters import follows_updates_of_deepseek, parameters, unchanged
from tests.engines.vllm.subject import IN_PROCESS, connected


def test_a_draft_from_the_targets_checkpoint_equals_a_cold_load(tmp_path):
    names = follows_updates_of_deepseek(tmp_path, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    assert any(name.startswith("draft.") and name.endswith("W_UV") for name in names)


def test_a_draft_with_a_checkpoint_of_its_own_is_a_component_of_its_own(tmp_path):
    draft = {"method": "draft_model", "model": str(models.checkpoint("tied", "a")), "num_speculative_tokens": 1}
    with connected(tmp_path, "LLM", env=IN_PROCESS, speculative_config=draft) as (subject, fleet):
        cold = subject.process.run(parameters)
        fleet.update_weights(models.tensors("llama", "b"))
        assert unchanged(cold, subject.process.run(parameters)) == [name for name in cold if name.startswith("draft.")]
        fleet.update_weights(models.tensors("tied", "b"), component="draft")
        assert unchanged(cold, subject.process.run(parameters)) == []
        fleet.update_weights(models.tensors("tied", "a"), component="draft")
        fleet.update_weights(models.tensors("llama", "a"))
        torch.testing.assert_close(subject.process.run(parameters), cold, rtol=0, atol=0)


def fuse_the_gates(host):
    """As vLLM does for a shared expert on ROCm."""
    model = host.llm.llm_engine.model_executor.driver_worker.get_model()
    experts = model.model.layers[0].mlp.experts
    assert experts._fse_fuse_gate is False
    experts._fse_fuse_gate = True


def test_a_model_that_copies_weights_at_its_first_pass_is_refused(tmp_path):
    with HostProcess(tmp_path / "vllm.log", IN_PROCESS) as process:
        process.build("LLM", models.checkpoint("moe", "a")).run(fuse_the_gates)
        with refusal("UNIMPLEMENTED", "MoERunner copies weights at its first forward pass", "use vLLM 0.36"):
            process.run(Host.attach)
