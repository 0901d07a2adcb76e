"""A live module gives what its checkpoint would hold, whatever wraps it, and the trainer is left as it was."""

import copy
import gc
import socket
import weakref

import huggingface_hub.constants
import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers import core_model_loading as loading

from omnictl.errors import Error
from omnictl.sources.catalog import catalog_of
from omnictl.sources.merge import merged_tensors
from omnictl.sources.module import module_aliases, module_tensors, unfuse
from omnictl.sources.names import strip_wrappers
from tests.unit.trainers import KINDS, adapted, model, sent, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def saved(module, folder):
    module.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def assert_same(tensors, expected):
    torch.testing.assert_close(dict(tensors), dict(expected), rtol=0, atol=0)


def copies(tensors):
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_its_checkpoint_as_views(tmp_path, kind):
    module = train(model(kind))
    expected = saved(module, tmp_path)
    assert_same(module_tensors(module), expected)
    assert_same(module_tensors(type(module).from_pretrained(tmp_path)), expected)

    blank = model(kind)
    with torch.no_grad():
        for name, view in module_tensors(blank).items():
            view.copy_(expected[name])
    assert_same(blank.state_dict(), module.state_dict())


@pytest.mark.parametrize("operation", [loading.Transpose(), loading.Interleave(dim=0)], ids=["view", "copy"])
def test_any_conversion_of_the_models_own_is_undone(tmp_path, operation):
    module = model()
    module._weight_conversions = [
        loading.WeightConverter("mlp.other.weight", "mlp.down_proj.weight", [operation]),
        loading.WeightConverter("mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [loading.Chunk()]),
    ]
    for step in "12":
        tensors = module_tensors(train(module))
        assert "model.layers.1.mlp.both.weight" in tensors
        assert_same(tensors, saved(module, tmp_path / step))


def test_a_tied_tensor_comes_once_under_its_checkpoint_name():
    module = model("tied")
    module._modules = dict(reversed(module._modules.items()))
    assert module_aliases(module) == {"lm_head.weight": "model.embed_tokens.weight"}
    assert "lm_head.weight" not in module_tensors(module)
    module.lm_head.weight = nn.Parameter(module.lm_head.weight.data)
    assert "lm_head.weight" in module_aliases(module)
    module.lm_head.weight.data = module.lm_head.weight.data.clone()
    assert not module_aliases(module) and "lm_head.weight" in module_tensors(module)


def test_buffers_come_unless_derived_and_empty_tensors_are_not_tied():
    module = nn.ModuleDict({"module": nn.BatchNorm1d(2), "base_layer": nn.Linear(2, 2, bias=False)})
    module.register_buffer("derived", torch.ones(1), persistent=False)
    module.register_buffer("empty", torch.empty(0))
    module.register_buffer("also_empty", torch.empty(0))
    assert list(module_tensors(module)) == list(module.state_dict())


def test_wrappers_leave_no_trace(process_group):
    expected = copies(module_tensors(model("mixtral")))
    module = adapted(model("mixtral"), modules_to_save=["lm_head"], trainable_token_indices=[3])
    layers = module.base_model.model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(module), backend="eager")
    assert_same(module_tensors(wrapped), expected)
    assert_same(sent(wrapped.state_dict(), merge=False), model("mixtral").state_dict())


def test_sharded_tensors_pass_through_and_are_unfused_once_gathered(process_group):
    expected = copies(module_tensors(model("mixtral")))
    module = model("mixtral")
    module_tensors(module)
    fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
    parts = [unfuse(module, name, tensor.full_tensor()) for name, tensor in module_tensors(module).items()]
    assert_same([part for some in parts for part in some], expected)


def test_a_sharded_adapter_is_merged_whole(process_group):
    module = adapted(use_dora=True)
    expected = copies(dict(merged_tensors(module)))
    fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
    assert_same({n: t.full_tensor() if hasattr(t, "full_tensor") else t for n, t in merged_tensors(module)}, expected)


def test_a_module_inside_fsdp1_is_refused_while_its_parameters_are_flattened(process_group):
    module = FullyShardedDataParallel(model(), device_id=torch.device("cpu"))
    with pytest.raises(Error, match="pass the FullyShardedDataParallel"):
        module_tensors(module.module)
    with FullyShardedDataParallel.summon_full_params(module):
        assert_same(module_tensors(module), module_tensors(model()))


def restride(module):
    packed = module.model.layers[0].mlp.experts.gate_up_proj
    packed.data = packed.data.mT.contiguous().mT


CHANGES = {
    "cast": lambda module: module.bfloat16(),
    "assigned": lambda module: module.load_state_dict(train(copy.deepcopy(module)).state_dict(), assign=True),
    "swapped": lambda module: torch.utils.swap_tensors(module.lm_head.weight, nn.Parameter(torch.ones(32, 16))),
    "restrided": restride,
    "module replaced": lambda module: setattr(module, "lm_head", nn.Linear(16, 32)),
    "layer removed": lambda module: module.model.layers.pop(0),
    "buffer added": lambda module: module.model.norm.register_buffer("count", torch.ones(1)),
    "bias set": lambda module: setattr(module.lm_head, "bias", nn.Parameter(torch.ones(32))),
    "adapter added": lambda module: peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), module),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_repeat_call_follows_the_model(change):
    module = model("qwen3-moe")
    module_tensors(module)
    CHANGES[change](module)
    assert_same(module_tensors(train(module)), module_tensors(copy.deepcopy(module)))


def test_no_memory_is_kept_alive():
    module = model("qwen3-moe")
    packed = module.model.layers[0].mlp.experts.gate_up_proj
    module_tensors(module)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (packed, module.lm_head.weight)]
    packed.data = torch.empty(0)
    del module.lm_head
    assert [storage() for storage in storages] == [None, None]
    whole = weakref.ref(module)
    del module
    gc.collect()
    assert whole() is None


def test_a_module_that_contains_itself_is_refused():
    module = nn.Module()
    module.again = module
    with pytest.raises(Error, match="contains itself"):
        module_tensors(module)


MERGES = {
    "plain": ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}}),
    "dora": ("llama", {"use_dora": True}),
    "head": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "biases": ("llama", {"bias": "all", "lora_bias": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tokens": ("tied", {"trainable_token_indices": [3, 5]}),
    "tied copy": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "pissa": ("llama", {"init_lora_weights": "pissa"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "experts": ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "renamed": ("llava", {}),
}


@pytest.mark.parametrize("case", MERGES)
def test_merging_equals_pefts_and_leaves_the_model_as_it_was(case):
    kind, config = MERGES[case]
    module = adapted(model(kind), **config)
    before = copies(module.state_dict())
    merged = copies(dict(merged_tensors(module)))
    assert_same(module.state_dict(), before)
    assert_same(dict(merged_tensors(module)), merged)
    expected = module_tensors(module.merge_and_unload())
    if kind == "tied":
        expected.pop("lm_head.weight", None)
    assert_same(merged, expected)


def test_merging_takes_the_active_one_of_several_adapters():
    module = adapted(modules_to_save=["lm_head"])
    module.add_adapter("other", peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    module.set_adapter("other")
    merged = copies(dict(merged_tensors(module)))
    assert_same(merged, module_tensors(module.merge_and_unload()))


@pytest.mark.parametrize("config", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}])
def test_an_adapter_that_unties_the_head_is_refused_before_any_tensor(config):
    with pytest.raises(Error, match="ensure_weight_tying"):
        merged_tensors(adapted(model("tied"), **config))


def test_a_base_that_an_adapter_has_changed_is_never_sent_as_the_base():
    with pytest.raises(Error, match=r"pissa.*merge=True"):
        sent(adapted(init_lora_weights="pissa"), merge=False)
    module = adapted()
    module_tensors(module)
    merged = copies(dict(merged_tensors(module)))
    module.merge_adapter()
    with pytest.raises(Error, match="unmerge_adapter"):
        sent(module, merge=False)
    assert_same(dict(merged_tensors(module)), merged)


def test_there_is_nothing_to_merge_without_layers():
    prompted = peft.get_peft_model(model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert_same(module_tensors(prompted), module_tensors(model()))
    for module in (prompted, model()):
        with pytest.raises(Error, match="nothing to merge"):
            merged_tensors(module)


@pytest.mark.parametrize(
    ("name", "stripped"),
    [
        ("_orig_mod.base_model.model.layers.0._checkpoint_wrapped_module.q.base_layer.weight", "layers.0.q.weight"),
        ("module._fsdp_wrapped_module.norm.weight", "norm.weight"),
        ("my_base_layer_norm.weight", "my_base_layer_norm.weight"),
        ("my_base_layer.module.weight", "my_base_layer.module.weight"),
    ],
)
def test_only_whole_wrapper_names_are_stripped(name, stripped):
    assert strip_wrappers(name) == stripped


def test_a_mapping_is_refused_if_names_collide_or_it_is_an_adapter():
    one = torch.ones(1)
    plain = {"module.weight": one, "other.weight": one}
    assert_same(sent(plain), plain)
    with pytest.raises(Error, match=r"_orig_mod\.a") as caught:
        sent({"a": one, "_orig_mod.a": one})
    assert caught.value.reason == "DUPLICATE_TENSOR"
    with pytest.raises(Error, match="add_lora"):
        sent(peft.get_peft_model_state_dict(adapted(modules_to_save=["lm_head"])))


@pytest.mark.parametrize(
    "kind", ["mixtral", "qwen3-moe", "granite", "phi", "ernie", "neox", "nemotron", "llava", "gpt2"]
)
def test_every_form_of_a_model_is_fitted_to_the_engines_spelling(tmp_path, kind):
    module = train(model(kind))
    as_saved, in_memory = saved(module, tmp_path), copies(module.state_dict())
    on_the_hub = {
        name.removeprefix("transformer.").replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in as_saved.items()
    }
    if module.config.tie_word_embeddings:
        del in_memory["lm_head.weight"]
    for engine in (as_saved, on_the_hub):
        for source in (module, in_memory, iter(in_memory.items()), tmp_path):
            assert_same(sent(source, engine), engine)
    for source in (module, in_memory, iter(in_memory.items())):
        assert_same(sent(source, in_memory), in_memory)


def test_packed_experts_are_transposed_where_the_engines_are():
    state = model("qwen3-moe").state_dict()
    engine = {name: tensor.mT if ".experts." in name else tensor for name, tensor in state.items()}
    for source in (model("qwen3-moe"), state, iter(state.items())):
        assert_same(sent(source, engine), engine)


def test_a_name_that_could_mean_two_of_the_engines_is_left_as_it_is():
    one = torch.ones(1)
    engine = {"model.norm.weight": one, "language_model.model.norm.weight": one}
    assert list(sent({"model.language_model.norm.weight": one}, engine)) == ["model.language_model.norm.weight"]


def test_a_vision_model_built_from_its_config_keeps_its_names_when_sharded(process_group):
    expected, module = module_tensors(model("llava")).keys(), model("llava")
    for part in (module.model.language_model, module.model, module):
        fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
    assert module_tensors(module).keys() == expected


@pytest.mark.parametrize("kind", ["tied", "mixtral", "llava"])
def test_a_catalog_is_the_same_from_headers_and_from_a_config(tmp_path, monkeypatch, kind):
    def described(tensors):
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    folder = tmp_path / "models--org--name/snapshots/only"
    module = model(kind).bfloat16()
    expected = described(saved(module, folder))
    assert described(catalog_of("org/name")) == expected
    (folder / "model.safetensors").unlink()
    for catalog in (catalog_of("org/name"), catalog_of(folder), catalog_of("org/absent", module.config)):
        assert described(catalog) == expected and all(tensor.is_meta for tensor in catalog.values())
    with pytest.raises(Error, match="org/absent does not exist"):
        catalog_of("org/absent")
