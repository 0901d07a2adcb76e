"""Each family of diffusion models, judged by its images."""

import gc

import pytest
from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from tests.conformance import refusal
from tests.engines.vllm_omni import checkpoints
from tests.engines.vllm_omni.families import Family
from tests.engines.vllm_omni.host import Host
from tests.engines.vllm_omni.processes import HostProcess


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_family(tmp_path, family):
    with HostProcess(tmp_path / "omni.log") as process:
        Family(process, family).assert_follows()


def count_offloaders(_host):
    return sum(type(thing).__name__ == "LayerwiseOffloadHook" for thing in gc.get_objects())


def test_layerwise_offloading(tmp_path):
    with HostProcess(tmp_path / "omni.log") as process:
        subject = Family(process, "qwen", enable_layerwise_offload=True, pin_cpu_memory=False)
        assert process.run(count_offloaders)
        subject.assert_follows()


def test_a_pipeline_with_a_fused_adapter_is_refused_as_an_update_would_drop_it(tmp_path):
    tensors = get_peft_model_state_dict(checkpoints.peft_model("qwen", "a", "x"))
    file = tmp_path / "distilled.safetensors"
    save_file({name.replace("base_model.model", "transformer"): tensor for name, tensor in tensors.items()}, file)
    with HostProcess(tmp_path / "omni.log") as process:
        process.run(Host.build, checkpoints.pipeline("qwen", "a"), lora_backend="distill", lora_path=str(file))
        with refusal("UNIMPLEMENTED", "--lora-backend distill", "merge it into the checkpoint"):
            process.run(Host.attach)
