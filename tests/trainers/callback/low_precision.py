"""A trainer that keeps or computes its weights in few bits sends the numbers that it computes with."""

import socket

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from omnictl.errors import Error
from omnictl.sources.formats import Listing
from omnictl.sources.shards import gathered
from omnictl.sources.source import Selection, opened
from tests.unit.trainers import adapted, model, sent

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def quantized(folder, **options):
    model().save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


@pytest.mark.parametrize("dora", [False, True])
def test_qlora_is_merged_into_its_dequantised_base(tmp_path, dora):
    module = adapted(quantized(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4"), use_dora=dora)
    engine, tokens = model(), torch.arange(3, 12)[None]
    engine.load_state_dict(sent(module, merge=True))
    with torch.enable_grad():  # without, bitsandbytes repacks a CPU's weights for inference
        expected = module.train()(input_ids=tokens).logits
    torch.testing.assert_close(engine(input_ids=tokens).logits, expected, rtol=0, atol=1e-5)


def test_an_8_bit_base_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(Error, match="add_lora"):
        sent(adapted(quantized(tmp_path, load_in_8bit=True)), merge=True)


def test_float8_training_sends_its_full_precision_weights(monkeypatch):
    expected = model().state_dict()
    module = convert_to_float8_training(model(), config=Float8LinearConfig(enable_fsdp_float8_all_gather=True))
    found = [sent(source) for source in (module, module.state_dict(), module.named_parameters())]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        with opened(module, Selection(), lambda: Listing({}, {}), True) as sharded:
            found.append({name: shard.tensor for name, (shard,) in sharded.tensors.items()})
        found.append({name: gathered(tensor) for name, tensor in module.state_dict().items()})
    finally:
        dist.destroy_process_group()
    for tensors in found:
        assert set(map(type, tensors.values())) == {torch.Tensor}
        torch.testing.assert_close(tensors, dict(expected), rtol=0, atol=0)
