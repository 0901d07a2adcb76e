"""Whatever a source holds is sent, is shown to change nothing, or is refused, unless the caller asks for less."""

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from omnictl.errors import Error
from omnictl.lora import fold
from omnictl.sources.adapter import read_adapter
from omnictl.sources.module import module_tensors
from tests.unit.trainers import adapted, assert_pefts_numbers, model, sent, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def assert_same(tensors, expected):
    torch.testing.assert_close(tensors, dict(expected), rtol=0, atol=0)


def as_file(module, folder):
    save_file({name: tensor.clone() for name, tensor in module.state_dict().items()}, folder / "model.safetensors")
    return folder


def through_one_buffer(module, _):
    buffer = torch.empty(1000)
    for name, tensor in module.state_dict().items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


FORMS = {
    "module": lambda module, _: module,
    "mapping": lambda module, _: module.state_dict(),
    "generator": through_one_buffer,
    "checkpoint": as_file,
}
#: An adapter's config, and the only tensors of it that are trained.
TRAININGS = {
    "linear": ({}, "layers.1.self_attn.v_proj.lora_B"),
    "embedding": ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    "bias": ({"lora_bias": True}, "lora_B.default.bias"),
    "copy": ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
}


def untrained(**config):
    return peft.get_peft_model(model(), peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], **config}))


@torch.no_grad()
def nudge(module, part, by=1e-3):
    for name, tensor in module.named_parameters():
        if part in name:
            tensor.view(-1)[-1] += by


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("training", TRAININGS)
def test_an_adapter_needs_merge_once_it_is_trained(tmp_path, form, training):
    config, trained = TRAININGS[training]
    module, base = untrained(**config), model().state_dict()
    assert_same(sent(FORMS[form](module, tmp_path)), base)
    nudge(module, trained)
    with pytest.raises(Error, match=r"trained adapter.*merge=False"):
        sent(FORMS[form](module, tmp_path))
    assert_same(sent(FORMS[form](module, tmp_path), merge=False), base)


@pytest.mark.parametrize(
    ("config", "trained"),
    [
        (peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "magnitude"),
        (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3]), "trainable_tokens"),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "ia3_l"),
        (peft.LoHaConfig(target_modules=["k_proj"]), "hada_w2_b"),
    ],
    ids=["dora", "tokens", "ia3", "loha"],
)
def test_any_peft_method_needs_merge_once_it_is_trained(config, trained):
    module = peft.get_peft_model(model(), config)
    assert_same(sent(module), model().state_dict())
    nudge(module, trained, 0.1)
    with pytest.raises(Error, match="trained adapter"):
        sent(module)


def test_a_prompt_is_never_dropped_unasked():
    module = peft.get_peft_model(model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(Error, match=r"prompt.*merge=False"):
        sent(module)
    assert_same(sent(module, merge=False), model().state_dict())


def test_an_adapter_that_the_model_does_not_use_needs_no_merge():
    module = adapted()
    with module.disable_adapter():
        assert_same(sent(module), model().state_dict())
    module.add_adapter("fresh", peft.LoraConfig(target_modules=["k_proj"]))
    module.set_adapter("fresh")
    assert_same(sent(module), model().state_dict())


@pytest.mark.parametrize("key", ["q.lora_A.weight", "q.lora_B.default.weight", "head.modules_to_save.default.weight"])
def test_a_stray_tensor_of_an_adapter_is_refused(key):
    tensors = {"q.weight": torch.ones(2, 2), key: torch.ones(2, 2)}
    for source in (tensors, iter(tensors.items())):
        with pytest.raises(Error, match=key):
            sent(source)


@pytest.mark.parametrize("inner", ["", "lora_adapter"])
def test_a_trained_adapter_saved_beside_its_base_is_not_dropped(tmp_path, inner):
    model().save_pretrained(tmp_path)
    untrained().save_pretrained(tmp_path / inner)
    assert_same(sent(tmp_path), model().state_dict())
    adapted().save_pretrained(tmp_path / inner)
    with pytest.raises(Error, match="trained adapter"):
        sent(tmp_path)
    assert_same(sent(tmp_path, merge=False), model().state_dict())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ignore", [["v_head.*"], "v_head.*"])
def test_ignore_leaves_out_only_what_it_names(tmp_path, form, ignore):
    module = model()
    module.v_head = nn.Linear(16, 1)
    assert "v_head.bias" in sent(FORMS[form](module, tmp_path))
    compiled = torch.compile(module, backend="eager")
    assert_same(sent(FORMS[form](compiled, tmp_path), ignore=ignore), model().state_dict())


def test_ignore_applies_to_a_merged_model_and_to_single_experts():
    assert "lm_head.weight" not in sent(adapted(), merge=True, ignore=["lm_head.*"])
    module = model("qwen3-moe")
    names = module_tensors(module)
    for source in (module, module.state_dict(), iter(module.state_dict().items())):
        assert sent(source, names, ignore=["*.experts.1.*"]).keys() == {n for n in names if ".experts.1." not in n}


def test_an_engine_with_an_untied_head_gets_the_tied_one():
    for module, merge in ((model("tied"), None), (adapted(model("tied")), True)):
        assert "lm_head.weight" not in sent(module, merge=merge)
        tensors = sent(module, model().state_dict(), merge=merge)
        assert torch.equal(tensors["lm_head.weight"], tensors["model.embed_tokens.weight"])


def test_an_adapter_is_refused_while_its_base_is_trained_too():
    module = adapted()
    module.base_model.model.model.norm.weight.requires_grad_()
    with pytest.raises(Error, match=r"model\.norm\.weight.*not frozen"):
        read_adapter(module)
    assert_pefts_numbers(fold(*read_adapter(module, ignore=["*.norm.*"])), module, model())


def test_ignore_leaves_a_trained_head_out_of_an_adapter(tmp_path):
    module = adapted(modules_to_save=["lm_head"])
    module.save_pretrained(tmp_path)
    expected = read_adapter(adapted())[1].keys()
    for source in (module, tmp_path):
        assert len(fold(*read_adapter(source, ignore=["lm_head.*"]))) * 2 == len(expected)
        with pytest.raises(Error, match="lm_head"):
            fold(*read_adapter(source, ignore=["other.*"]))


def test_fsdp1s_original_parameters_are_refused_without_their_wrapper():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        module = FullyShardedDataParallel(train(model()), device_id=torch.device("cpu"), use_orig_params=True)
        for _ in range(2):
            with pytest.raises(Error, match="pass the FullyShardedDataParallel"):
                sent(module.module)
            with FullyShardedDataParallel.summon_full_params(module):
                assert sent(module)["lm_head.weight"].shape == (32, 16)
    finally:
        dist.destroy_process_group()
