"""What holds for every diffusion stage, beyond the conformance suite."""

import pytest
import torch
from safetensors.torch import load_file

import omnictl
from tests.conformance import SharedEngine, refusal
from tests.engines.vllm_omni import checkpoints


class ComponentTests(SharedEngine):
    @pytest.fixture
    def restored(self, subject, fleet):
        yield
        subject.send_other_components(fleet.client)

    def test_each_component_is_addressed_by_its_name(self, subject, fleet, restored):
        subject.check("a")  # Fills the prompt cache, if there is one.
        previous = subject.answer()
        for component, folder in subject.other_components("c").items():
            fleet.update_weights(folder, component=component)
            assert fleet.verify(folder, component=component).ok
            latest = subject.answer()
            assert subject.distance(latest, dict([previous])) > 0, component
            previous = latest
        subject.check("c")

    def test_a_pipelines_folder_updates_every_component(self, subject, fleet, restored):
        for weights in "cb":
            fleet.client.update_weights(str(checkpoints.pipeline(subject.family, weights)))
            subject.check(weights)
        fleet.client.update_weights(omnictl.OnEngine(str(checkpoints.pipeline(subject.family, "c"))))
        subject.check("c")

    def test_a_trainers_text_encoder_arrives_under_its_checkpoints_names(self, subject, fleet, restored):
        import transformers

        others = subject.other_components("c")
        folder = others.pop("text_encoder")
        kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
        fleet.update_weights(kind.from_pretrained(folder), component="text_encoder")
        for component, folder in others.items():
            fleet.update_weights(folder, component=component)
        subject.check("c")

    def test_a_misspelt_name_refuses_every_component(self, subject, fleet):
        vae = load_file(checkpoints.pipeline(subject.family, "c") / "vae" / checkpoints.DIFFUSERS_FILE)
        source = {f"vae.{name}": tensor for name, tensor in vae.items()}
        source |= {f"transformer.{name}": tensor for name, tensor in subject.tensors("b").items()}
        with refusal("UNKNOWN_TENSOR", "vae.decoder.conv_in.wieght"):
            fleet.client.update_weights({**source, "vae.decoder.conv_in.wieght": torch.ones(1)}, partial=True)
        subject.check("a")

    def test_an_adapter_on_a_module_without_a_lora_layer_is_refused(self, subject, fleet):
        component, module = (
            ("transformer", "norm_out.linear") if subject.family == "sd3" else ("vae", "decoder.conv_in")
        )
        weight = load_file(checkpoints.pipeline(subject.family, "a") / component / checkpoints.DIFFUSERS_FILE)
        rows, columns = weight[f"{module}.weight"].shape[:2]
        pair = {f"{module}.lora_A.weight": torch.ones(2, columns), f"{module}.lora_B.weight": torch.ones(rows, 2)}
        with refusal("BAD_ADAPTER", module):
            fleet.add_lora("policy", pair, config={"r": 2, "lora_alpha": 2}, component=component)
        subject.check("a")

    def test_an_adapter_from_a_diffusers_file_needs_no_component(self, subject, fleet, tmp_path):
        from diffusers import QwenImagePipeline
        from peft import get_peft_model_state_dict

        model = subject.peft_model("a", "y")
        layers = {
            name.removeprefix("base_model.model."): tensor for name, tensor in get_peft_model_state_dict(model).items()
        }
        config = model.peft_config["default"].to_dict()
        QwenImagePipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config)
        fleet.client.add_lora("policy", str(tmp_path))
        subject.check("a", "y", "policy")
