"""An adapter means the same from a live model, from files and from tensors."""

import json
import os

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from omnictl.errors import Error
from omnictl.lora import fold
from omnictl.sources.adapter import read_adapter
from tests.unit.trainers import adapted, assert_pefts_numbers, model, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"v_proj": 1, r"^model\.layers\.1\..*": 20}}


def pairs(source, **options):
    """As a worker sees them: with the component's prefix."""
    config, tensors = read_adapter(source, **options)
    prefix = options["component"] + "." if "component" in options else ""
    return fold(config, {prefix + key: tensor for key, tensor in tensors.items()})


def deltas(source, **options):
    return {module: b @ a for module, (a, b) in pairs(source, **options).items()}


def refusal(source, reason="BAD_ADAPTER", **options):
    with pytest.raises(Error) as caught:
        pairs(source, **options)
    assert caught.value.reason == reason
    return str(caught.value)


def saved(module, folder, **options):
    module.save_pretrained(folder, **options)
    return folder


def through_one_buffer(tensors):
    buffer = torch.empty(1000)
    for key, tensor in tensors.items():
        yield key, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
    buffer.zero_()


def wrapped(module):
    layers = module.base_model.model.model.layers
    layers[1] = checkpoint_wrapper(layers[1])
    return torch.compile(module, backend="eager")


def state(module):
    return peft.get_peft_model_state_dict(module)


def config_of(module):
    return module.peft_config["default"]


SOURCES = {
    "model": lambda module, folder: pairs(module),
    "wrapped": lambda module, folder: pairs(wrapped(module)),
    "inner model": lambda module, folder: pairs(module.get_base_model()),
    "folder": lambda module, folder: pairs(saved(module, folder), on_engine=True, roots=[folder]),
    "file": lambda module, folder: pairs(str(saved(module, folder) / "adapter_model.safetensors")),
    "bin": lambda module, folder: pairs(saved(module, folder, safe_serialization=False)),
    "mapping": lambda module, folder: pairs(state(module), config=config_of(module)),
    "dict config": lambda module, folder: pairs(state(module), config=config_of(module).to_dict()),
    "live keys": lambda module, folder: pairs(
        {name: tensor for name, tensor in wrapped(module).named_parameters() if tensor.requires_grad},
        config=(saved(module, folder) / "adapter_config.json").read_text(),
    ),
    "reused buffer": lambda module, folder: pairs(through_one_buffer(state(module)), config=config_of(module)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_pefts_numbers(tmp_path, source):
    module = adapted(target_modules=["q_proj", "v_proj", "embed_tokens", "lm_head"], use_rslora=True, **PATTERNS)
    assert_pefts_numbers(SOURCES[source](module, tmp_path), module, model())


def test_a_config_keeps_its_key_order_and_whole_numbers():
    config = json.loads(read_adapter(adapted(**PATTERNS))[0])
    assert list(config["alpha_pattern"]) == list(PATTERNS["alpha_pattern"])
    assert type(config["r"]) is int and config["target_modules"] == ["q_proj", "v_proj"]


def test_every_way_to_write_the_targets_gives_the_same_modules():
    names = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    ways = ["all-linear", r".*\.\w+_proj", names, set(names)]
    found = [set(pairs(state(adapted(target_modules=way)), config={"r": 4, "target_modules": way})) for way in ways]
    assert len(found[0]) == 14 and all(modules == found[0] for modules in found)


def test_patterns_still_match_under_a_component_and_after_renames():
    module = adapted(**PATTERNS)
    expected = {f"thinker.{name}": delta for name, delta in deltas(module).items()}
    torch.testing.assert_close(deltas(module, component="thinker"), expected)

    module = adapted(model("llava"), alpha_pattern={r"^model\.language_model\.layers\.1\..*": 20})
    assert "language_model.model.layers.1.self_attn.q_proj" in pairs(module)
    assert_pefts_numbers(pairs(module), module, model("llava"))


def test_a_live_layers_own_scale_wins_over_the_config():
    module = adapted()
    module.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 0.25)
    assert_pefts_numbers(pairs(module), module, model())


def test_an_adapter_injected_by_transformers_is_found():
    module = model()
    module.add_adapter(peft.LoraConfig(target_modules=["o_proj"]), "policy")
    assert_pefts_numbers(pairs(train(module)), module, model())


def test_one_of_several_adapters_is_picked_by_name(tmp_path):
    module = adapted()
    module.add_adapter("other", peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False))
    saved(module, tmp_path)
    live = {name: tensor for name, tensor in module.named_parameters() if "lora_" in name}
    for name in ("other", "default"):
        module.set_adapter(name)
        picked = pairs(live, adapter=name, config=module.peft_config[name])
        for found in (pairs(module), pairs(module, adapter=name), pairs(tmp_path, adapter=name), picked):
            assert_pefts_numbers(found, module, model())
    for source in (module, tmp_path):
        assert "default, other" in refusal(source, "UNKNOWN_ADAPTER", adapter="third")
    assert "pick one" in refusal(live, config={})
    module.base_model.set_adapter(["default", "other"])
    assert "pick one" in refusal(module)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"bias": "all"}),
        ("llama", {"init_lora_weights": "pissa"}),
    ],
    ids=str,
)
def test_what_engines_cannot_hold_is_refused_from_every_source(tmp_path, kind, config):
    module = adapted(model(kind), **config)
    [field] = config
    for message in (refusal(module), refusal(saved(module, tmp_path))):
        assert field in message and "merge=True" in message
    if field != "init_lora_weights":  # the only one that leaves no mark on the tensors
        assert refusal(state(module), config={"r": 4})


def test_a_converted_pissa_adapter_is_plain_lora(tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa")
    module = peft.get_peft_model(model(), config)
    config_of(module).init_lora_weights = True
    saved(module, tmp_path / "initial")
    config_of(module).init_lora_weights = "pissa"
    saved(train(module), tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_pefts_numbers(pairs(tmp_path / "plain"), module, model())


def test_resized_embeddings_saved_with_an_adapter_are_not_dropped(tmp_path):
    assert "model.embed_tokens.weight" in refusal(saved(adapted(), tmp_path, save_embedding_layers=True))


@pytest.fixture
def transformer():
    torch.manual_seed(0)
    widths = {"joint_attention_dim": 8, "caption_projection_dim": 8, "pooled_projection_dim": 8}
    module = diffusers.SD3Transformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=2, **widths)
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {r"^transformer_blocks\.1\..*": 9}}
    module.add_adapter(peft.LoraConfig(r=4, lora_alpha=6, target_modules=["to_q", "to_k"], **patterns))
    return train(module)


def pefts_deltas(module, prefix=""):
    layers = [(name, layer) for name, layer in module.named_modules() if hasattr(layer, "lora_A")]
    return {prefix + name: layer.get_delta_weight("default") for name, layer in layers}


def test_diffusers_models_and_files_give_pefts_numbers(tmp_path, transformer):
    expected = pefts_deltas(transformer, "transformer.")
    transformer.save_lora_adapter(tmp_path / "model")
    diffusers.loaders.QwenImageLoraLoaderMixin.save_lora_weights(
        tmp_path / "pipeline", state(transformer), transformer_lora_adapter_metadata=config_of(transformer).to_dict()
    )
    torch.testing.assert_close(deltas(tmp_path / "pipeline"), expected)
    for source in (transformer, tmp_path / "model", tmp_path / "pipeline/pytorch_lora_weights.safetensors"):
        torch.testing.assert_close(deltas(source, component="transformer"), expected)
    assert "only for transformer" in refusal(tmp_path / "pipeline", component="vae")


def test_each_component_of_a_diffusers_file_has_its_own_config(tmp_path):
    shapes = {"lora_A": (2, 1), "lora_B": (1, 2)}
    tensors = {f"{part}.q.{half}.weight": torch.ones(shapes[half]) for part in ("unet", "text") for half in shapes}
    metadata = {"unet.r": 2, "unet.lora_alpha": 2, "text.r": 2, "text.lora_alpha": 6}
    save_file(tensors, tmp_path / "style.safetensors", {"lora_adapter_metadata": json.dumps(metadata)})
    assert deltas(tmp_path) == {"unet.q": 2, "text.q": 6}
    assert deltas(tmp_path, component="text") == {"text.q": 6}
    save_file(tensors, tmp_path / "style.safetensors")
    assert deltas(tmp_path) == {"unet.q": 2, "text.q": 2}


def test_a_kohya_pair_gets_its_alpha_or_the_way_to_convert_it(tmp_path):
    def kohya(module, rank, alpha):
        halves = {"lora_down.weight": torch.ones(rank, 1), "lora_up.weight": torch.ones(1, rank)}
        return {f"{module}.{key}": tensor for key, tensor in {**halves, "alpha": torch.tensor(alpha)}.items()}

    # The name of one module ends with that of another, which a pattern would also match.
    tensors = kohya("to_q", 4, 1.0) | kohya("a.to_q", 2, 8.0) | kohya("a.to_k", 2, 8.0)
    save_file(tensors, tmp_path / "kohya.safetensors")
    assert deltas(tmp_path / "kohya.safetensors") == deltas(tensors) == {"to_q": 1, "a.to_q": 8, "a.to_k": 8}
    assert "load_lora_weights" in refusal(kohya("lora_unet_mid_block_attn1_to_q", 4, 1.0))


#: A module as the family's own code names it, its shape, and the modules that diffusers splits it into.
COMMUNITY = {
    "flux": ("double_blocks.0.img_attn.qkv", (24, 8), [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]),
    "wan": ("blocks.0.ffn.0", (16, 8), ["blocks.0.ffn.net.0.proj"]),
    "qwen": ("transformer_blocks.1.attn.add_q_proj", (8, 8), ["transformer_blocks.1.attn.add_q_proj"]),
}


@pytest.mark.parametrize("family", COMMUNITY)
@pytest.mark.parametrize("kohya", [True, False], ids=["kohya", "comfyui"])
def test_kohyas_and_comfyuis_files_give_their_numbers_or_are_refused(tmp_path, family, kohya):
    module, (rows, columns), parts = COMMUNITY[family]
    a, b = torch.randn(2, columns).bfloat16(), torch.randn(rows, 2).bfloat16()

    def keys(module):
        name = "lora_unet_" + module.replace(".", "_") if kohya else f"diffusion_model.{module}"
        halves = ("lora_down", "lora_up") if kohya else ("lora_A", "lora_B")
        values = (a.clone(), b.clone(), torch.tensor(3.0))
        return dict(zip([*(f"{name}.{half}.weight" for half in halves), f"{name}.alpha"], values, strict=True))

    save_file(keys(module), path := tmp_path / "style.safetensors")
    changes = (1.5 * b.float() @ a.float()).chunk(len(parts))
    expected = {f"transformer.{part}": change for part, change in zip(parts, changes, strict=True)}
    torch.testing.assert_close(deltas(path, component="transformer"), expected)
    torch.testing.assert_close(deltas(path), expected)
    save_file(keys(module) | {"lora_te1_layer.diff_b": torch.ones(1)}, path)
    assert "diff_b" in refusal(path)
    torch.testing.assert_close(deltas(path, ignore=["lora_te1_*"]), expected)
    if family != "qwen":  # whose unknown modules keep their names, for the engine to refuse
        save_file(keys(module) | keys("unknown.layer"), path)
        assert "diffusers" in refusal(path)


def test_a_folder_that_is_no_adapter_says_why(tmp_path):
    folder = saved(adapted(), tmp_path / "run/checkpoint-20")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    expected = deltas(folder)
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-16"))
    torch.testing.assert_close(deltas(folder), expected)
    assert "checkpoint-20" in refusal(folder.parent)
    assert "holds no adapter" in refusal(tmp_path)
    refusal(folder, "PATH_NOT_ALLOWED", roots=[tmp_path / "elsewhere"])
    torch.save(load_file(weights), folder / "adapter_model.bin")
    assert "pickle" in refusal(folder / "adapter_model.bin", on_engine=True)
    config.unlink()
    assert "no adapter_config.json" in refusal(folder)
    _, tensors = read_adapter(folder, config={"r": 4})
    os.truncate(weights, 100)
    assert all(tensor.any() for tensor in tensors.values())
    assert "truncated" in refusal(folder)


def test_a_source_that_is_no_adapter_says_why():
    tensors = state(adapted())
    assert "update_weights" in refusal(model())
    assert "update_weights" in refusal(model().state_dict(), config={})
    assert "`config`" in refusal(tensors)
    assert "LoraConfig" in refusal(tensors, config=4)
    assert "twice" in refusal([*tensors.items()] * 2, "DUPLICATE_TENSOR", config={})
    for source in (None, b"path", [torch.ones(2, 2)], {"key": 1}):
        assert "an adapter is" in refusal(source, "INVALID_ARGUMENT", config={})
