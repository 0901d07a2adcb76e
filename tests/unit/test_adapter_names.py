"""An adapter reaches the engine's modules however the trainer names and packs them."""

import peft
import pytest
import torch
from safetensors.torch import load_file

import omnictl
from omnictl.lora import fold
from omnictl.sources.adapter import read_adapter
from omnictl.sources.module import module_tensors
from tests.conformance.base import refusal
from tests.unit.trainers import adapted, assert_pefts_numbers, model, sent

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def in_every_form(module, folder, engine):
    """The pairs that an engine with this checkpoint gets from the model, from its folder and from its tensors."""
    module.save_pretrained(folder)
    config, shapes = module.peft_config["default"], {name: tensor.shape for name, tensor in engine.items()}
    yield fold(*read_adapter(module), shapes=shapes)
    yield fold(*read_adapter(folder, on_engine=True), shapes=shapes)
    yield fold(*read_adapter(peft.get_peft_model_state_dict(module), config=config), shapes=shapes)
    trained = ((name, tensor) for name, tensor in module.named_parameters() if tensor.requires_grad)
    yield fold(*read_adapter(trained, config=config), shapes=shapes)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen3-moe", {"target_modules": USUAL}),
        ("qwen3-moe", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3-moe", {"target_parameters": BOTH[:1]}),
        ("qwen3-moe", {"target_parameters": ["layers.1.mlp.experts.down_proj", "layers.0.mlp.experts.gate_up_proj"]}),
        ("qwen3-moe", {"target_parameters": [*BOTH, "mlp.gate.weight"], "rank_pattern": {"gate.weight": 2}}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("mixtral", {"target_parameters": BOTH, "rank_pattern": {"experts.down_proj": 1}}),
        ("nemotron", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
        ("llava", {}),
    ],
    ids=str,
)
def test_every_form_gives_pefts_numbers_under_the_checkpoints_names(tmp_path, kind, config):
    module = adapted(model(kind), **config)
    for pairs in in_every_form(module, tmp_path, module_tensors(model(kind))):
        assert_pefts_numbers(pairs, module, model(kind))


@pytest.mark.parametrize("kind", ["gpt-oss", "qwen3-vl-moe"])
def test_experts_that_the_checkpoint_packs_get_a_pair_for_each_projection(tmp_path, kind):
    def packed(source, **options):
        tensors = sent(source, engine, **options)
        return {name: tensors[name] for name in engine if name.endswith(("experts.gate_up_proj", "experts.down_proj"))}

    # On the hub, both are [expert, in, out].
    engine = model(kind).state_dict()
    if kind == "qwen3-vl-moe":
        engine = {name: tensor.mT if ".experts." in name else tensor for name, tensor in engine.items()}
    module = adapted(model(kind), target_modules=[], target_parameters=BOTH)
    base, merged = packed(module, merge=False), packed(module, merge=True)
    for pairs in in_every_form(module, tmp_path, engine):
        assert len(pairs) == 2 * 3 * 3
        for name, (a, b) in pairs.items():
            block, expert, projection = name.rsplit(".", 2)
            key = f"{block}.{'down_proj' if projection == 'down_proj' else 'gate_up_proj'}"
            change = (merged[key] - base[key])[int(expert)]
            if projection != "down_proj":
                halves = (change[:, ::2], change[:, 1::2]) if kind == "gpt-oss" else change.chunk(2, 1)
                change = halves[projection == "up_proj"]
            torch.testing.assert_close(b @ a, change.T)


def test_packed_experts_are_refused_unless_the_config_tells_what_they_are():
    module = adapted(model("qwen3-moe"), target_modules=USUAL)
    tensors = peft.get_peft_model_state_dict(module)
    shapes = {name: tensor.shape for name, tensor in module_tensors(module).items()}
    with refusal("BAD_ADAPTER", "peft_config"):
        read_adapter(tensors, config={"r": 4, "target_modules": USUAL})
    with refusal("BAD_ADAPTER", "6 experts"):  # PEFT has doubled the rank of the gate and the up projection
        fold(*read_adapter(tensors, config={"r": 4, "target_parameters": BOTH}), shapes=shapes)


def test_two_spellings_of_one_module_are_refused():
    halves = {"lora_A.weight": torch.ones(1, 2), "lora_B.weight": torch.ones(2, 1)}
    tensors = {f"{module}.{half}": tensor for module in ("model.q", "q") for half, tensor in halves.items()}
    with refusal("BAD_ADAPTER", "two pairs"):
        fold('{"r": 1}', tensors, shapes={"model.q.weight": (2, 2)})


@torch.no_grad()
def test_a_vision_models_saved_adapter_binds_and_its_saved_head_must_be_the_engines(tmp_path):
    served, tokens = model("llava"), torch.arange(3, 12)[None]
    module = adapted(model("llava"), target_modules=["q_proj", "lm_head"])
    module.save_pretrained(tmp_path / "same")
    assert any(".base_layer." in key for key in load_file(tmp_path / "same/adapter_model.safetensors"))
    expected = module(input_ids=tokens).logits
    module.get_output_embeddings().base_layer.weight[5, 5] += 1
    module.save_pretrained(tmp_path / "trained")
    with omnictl.serve(served, listen="127.0.0.1:0") as server, omnictl.connect(server.address) as fleet:
        for form in (str, omnictl.OnEngine):
            fleet.add_lora("policy", form(tmp_path / "same"))
            with refusal("BAD_ADAPTER", "lm_head.weight"):
                fleet.add_lora("policy", form(tmp_path / "trained"))
            with server.step("policy"):
                torch.testing.assert_close(served(input_ids=tokens).logits, expected)
        fleet.add_lora("policy", tmp_path / "trained", ignore=["*.base_layer.*"])
