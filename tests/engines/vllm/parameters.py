"""Judges an in-process engine by its parameters, where the test platform has no kernels to run the model with."""

import torch

from tests.engines.vllm import architectures
from tests.engines.vllm.subject import IN_PROCESS, connected


def parameters(host):
    """What the engine computes with, any draft's too, as arrays."""
    worker = host.llm.llm_engine.model_executor.driver_worker
    models = {"target": worker.get_model(), "draft": worker.get_draft_model() or torch.nn.Module()}
    return {name: held.detach().numpy() for name, held in torch.nn.ModuleDict(models).named_parameters()}


def unchanged(before, after):
    return [name for name in before if (before[name] == after[name]).all()]


def follows_updates_of_deepseek(folder, **options):
    """Asserts that weights "b" change every parameter, and that "a" then gives a cold start's. Returns their names."""
    options |= {"model": architectures.deepseek("a"), "env": IN_PROCESS, "enable_sleep_mode": True}
    with connected(folder, "LLM", **options) as (subject, fleet):
        cold = subject.process.run(parameters)
        for sleeps in (False, True):
            fleet.update_weights(architectures.tensors(architectures.deepseek("b")))
            assert unchanged(cold, subject.process.run(parameters)) == []
            if sleeps:
                fleet.sleep(level=2)
                fleet.wake()
            stream = iter(architectures.tensors(architectures.deepseek("a")).items())
            fleet.update_weights(stream, max_staging_bytes=64 << 10)
            torch.testing.assert_close(subject.process.run(parameters), cold, rtol=0, atol=0)
    return list(cold)
