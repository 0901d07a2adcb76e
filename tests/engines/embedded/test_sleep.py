"""Sleep really gives the memory up."""

import pytest
import torch

from tests.conformance import refusal

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 8)
        self.second = torch.nn.Linear(8, 8, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("derived", torch.arange(8.0), persistent=False)

    def forward(self):
        return self.second(self.first(self.derived))


@pytest.mark.parametrize("device", DEVICES)
def test_level_two_frees_the_weights_and_keeps_derived_buffers(serve, device):
    module, trainer = Tied().to(device), Tied().to(device)
    server, fleet = serve(module)
    for _ in range(2):
        fleet.update_weights(trainer)
    storages = [parameter.untyped_storage() for parameter in module.parameters()]
    fleet.sleep(level=2)
    assert [storage.nbytes() for storage in storages] == [0, 0]
    assert module.first.weight.isnan().all()
    with refusal("ASLEEP"), server.step():
        pass
    with refusal("ASLEEP"):
        fleet.verify(trainer)
    fleet.wake()
    fleet.update_weights(trainer)
    with server.step():
        assert torch.equal(module(), trainer())
    assert module.second.weight is module.first.weight


@pytest.mark.parametrize("device", DEVICES)
def test_level_one_leaves_the_weights_in_host_memory_only(serve, device):
    module = Tied().to(device)
    before, storage = module(), module.first.weight.untyped_storage()
    server, fleet = serve(module)
    fleet.sleep(level=1)
    assert storage.device.type == "cpu" or storage.nbytes() == 0
    server.close()
    assert torch.equal(module(), before)


def test_a_new_source_is_compiled_against_weights_that_have_moved_twice(serve):
    module, trainer = (torch.nn.Linear(512, 512) for _ in range(2))
    _, fleet = serve(module)
    taken = []
    for source in (iter, iter, dict):
        fleet.sleep(level=2)
        taken.append(torch.ones(512, 512))  # so that the weights wake at another address
        fleet.wake()
        fleet.update_weights(source(trainer.state_dict().items()))
    assert torch.equal(module.weight, trainer.weight)


def test_memory_that_torch_does_not_own_is_let_go_unharmed(serve):
    module, trainer = Tied(), Tied()
    array = module.first.weight.detach().numpy().copy()
    before = array.copy()
    module.first.weight.data = torch.from_numpy(array)
    server, fleet = serve(module)
    fleet.sleep(level=2)
    fleet.wake()
    for _ in range(2):
        fleet.update_weights(trainer)
    with server.step():
        assert torch.equal(module(), trainer())
    assert (array == before).all()


def test_an_adapter_can_be_removed_while_asleep(serve):
    server, fleet = serve(Tied())
    tensors = {"first.lora_A.weight": torch.ones(1, 8), "first.lora_B.weight": torch.ones(8, 1)}
    fleet.add_lora("policy", tensors, config={"peft_type": "LORA", "r": 1, "lora_alpha": 1})
    fleet.sleep(level=1)
    fleet.remove_lora("policy")
    fleet.wake()
    with refusal("UNKNOWN_ADAPTER"), server.step("policy"):
        pass
