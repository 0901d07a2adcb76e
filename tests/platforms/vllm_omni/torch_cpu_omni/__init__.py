"""A vLLM-Omni platform for tests. It is active wherever it is installed.

Only kernels and the sleep allocator are stood in for. Executors, workers, loaders and LoRA managers are Omni's.
"""


def platform_class():
    return "torch_cpu_omni.platform.TorchCpuOmniPlatform"


def register_models():
    from vllm import ModelRegistry
    from vllm.model_executor.models import registry as vllm_registry
    from vllm_omni.model_executor.models.registry import OmniModelRegistry

    from torch_cpu_omni import pipelines

    # The front end asks one registry and the workers the other.
    for registry in (ModelRegistry, OmniModelRegistry):
        for name in ("TinyOmniLlama", "TinyOmniStages"):
            registry.register_model(name, f"torch_cpu_omni.models:{name}")
    pipelines.register()
    # To keep CUDA out of the front end, vLLM looks at a model class in a new process, which imports everything again.
    vllm_registry._run_in_subprocess = lambda inspect: inspect()
