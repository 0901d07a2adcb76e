"""Modules with a loader of their own, with post-load processing, and with neither."""

import pytest
import torch

import omnictl
from tests.conformance import refusal

X = torch.linspace(-1, 1, 4)


class Transposed(torch.nn.Module):
    """Two fused projections, kept transposed and scaled. Processing it twice, or not at all, changes the output."""

    def __init__(self):
        super().__init__()
        self.weight = self.unprocessed_parameters("cpu")["weight"]

    def unprocessed_parameters(self, device):
        return {"weight": torch.nn.Parameter(torch.zeros(6, 4, device=device))}

    def process_weights_after_loading(self):
        self.scale = torch.nn.Parameter(self.weight.abs().max())
        self.weight = torch.nn.Parameter(self.weight.T.contiguous() / self.scale)

    def forward(self, x):
        return x @ self.weight * self.scale


class Fused(torch.nn.Module):
    def __init__(self, tensors, processed):
        super().__init__()
        self.qk = Transposed() if processed else torch.nn.Linear(4, 6, bias=False)
        self.out = torch.nn.Linear(6, 2, bias=False)
        self.load_weights(tensors.items())
        if processed:
            self.qk.process_weights_after_loading()

    def load_weights(self, tensors):
        for name, tensor in tensors:
            target = {"q.weight": self.qk.weight[:3], "k.weight": self.qk.weight[3:], "out.weight": self.out.weight}
            target[name].data.copy_(tensor)

    def forward(self, x):
        return self.out(self.qk(x))


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"q.weight": (3, 4), "k.weight": (3, 4), "out.weight": (2, 6)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def assert_serves(server, module, tensors, adapter=None):
    with server.step(adapter):
        expected = tensors["out.weight"] @ torch.cat([tensors["q.weight"], tensors["k.weight"]]) @ X
        torch.testing.assert_close(module(X), expected)


def test_a_modules_own_loader_is_traced_and_replayed(serve):
    module = Fused(checkpoint(0), processed=False)
    server, fleet = serve(module)
    for seed in (1, 2):
        report = fleet.update_weights(checkpoint(seed))
        assert_serves(server, module, checkpoint(seed))
    assert report.reloaded_bytes == 0
    part = {"k.weight": checkpoint(3)["k.weight"]}
    fleet.update_weights(part, partial=True)
    assert_serves(server, module, checkpoint(2) | part)


@pytest.mark.parametrize("first", [True, False], ids=["first update", "later update"])
def test_what_the_loader_cannot_take_is_refused(serve, first):
    module = Fused(checkpoint(0), processed=False)
    server, fleet = serve(module)
    if not first:
        fleet.update_weights(checkpoint(0))
    with refusal("UNKNOWN_TENSOR", "v.weight"):
        fleet.update_weights(checkpoint(1) | {"v.weight": torch.ones(3, 4)})
    with refusal("SHAPE_MISMATCH", "q.weight"):
        fleet.update_weights(checkpoint(1) | {"q.weight": torch.ones(4, 3)})
    with refusal("MISSING_TENSOR"):
        fleet.update_weights({name: tensor for name, tensor in checkpoint(1).items() if name != "k.weight"})
    assert_serves(server, module, checkpoint(0))


@pytest.mark.parametrize("budget", [None, 64], ids=["staged", "streamed"])
def test_a_transposed_layer_is_processed_once_an_update_and_never_for_an_adapter(serve, budget):
    module = Fused(checkpoint(0), processed=True)
    address = module.qk.weight.data_ptr()
    server, fleet = serve(module)
    for seed in (1, 2, 3):
        report = fleet.update_weights(checkpoint(seed), max_staging_bytes=budget)
        assert_serves(server, module, checkpoint(seed))
    assert (report.replayed_bytes, report.reloaded_bytes) == (48, 96)
    assert module.qk.weight.data_ptr() == address
    assert fleet.verify(checkpoint(3)).ok

    a, b = torch.ones(1, 6), torch.tensor([[1.0], [2.0]])
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
    fleet.add_lora("policy", {"out.lora_A.weight": a, "out.lora_B.weight": b}, config=config)
    assert_serves(server, module, checkpoint(3))
    assert_serves(server, module, checkpoint(3) | {"out.weight": checkpoint(3)["out.weight"] + b @ a}, "policy")


def test_a_processed_layer_comes_whole_or_not_at_all(serve):
    module = Fused(checkpoint(0), processed=True)
    server, fleet = serve(module)
    fleet.update_weights(checkpoint(1))
    with refusal("MISSING_TENSOR", "k.weight"):
        fleet.update_weights({"q.weight": checkpoint(2)["q.weight"]}, partial=True)
    part = {"out.weight": checkpoint(2)["out.weight"]}
    fleet.update_weights(part, partial=True)
    assert_serves(server, module, checkpoint(1) | part)


def test_a_processed_layer_goes_through_the_colocated_cycle(serve):
    module = Fused(checkpoint(0), processed=True)
    server, fleet = serve(module)
    for seed in (1, 2):
        fleet.sleep(level=2)
        fleet.wake()
        with refusal("NOT_READY"), server.step():
            pass
        fleet.update_weights(checkpoint(seed))
        assert_serves(server, module, checkpoint(seed))


def test_processing_needs_no_loader(serve):
    module = Transposed()
    module.weight.data.fill_(1)
    module.process_weights_after_loading()
    server, fleet = serve(module)
    for seed in (1, 2):
        weight = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))
        fleet.update_weights({"weight": weight})
        with server.step():
            torch.testing.assert_close(module(X), weight @ X)


def test_processing_without_its_inverse_is_refused_at_the_start():
    module = torch.nn.Linear(2, 2)
    module.process_weights_after_loading = lambda: None
    with refusal("INVALID_ARGUMENT", "unprocessed_parameters"):
        omnictl.serve(module, listen="127.0.0.1:0")


@pytest.mark.parametrize("inference", [False, True], ids=["plain", "built in inference mode"])
def test_any_module_takes_its_parameters_and_buffers(serve, inference):
    def build():
        return torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3)).to(
            memory_format=torch.channels_last
        )

    with torch.inference_mode(inference):
        module = build()
    _, fleet = serve(module)
    trainer = build()
    for _ in range(2):
        trainer(torch.randn(2, 2, 4, 4))
        fleet.update_weights(trainer)
        torch.testing.assert_close(module.state_dict(), trainer.state_dict(), rtol=0, atol=0)


def test_a_module_without_memory_is_refused_at_the_start():
    with refusal("INVALID_ARGUMENT", "weight"):
        omnictl.serve(torch.nn.Linear(2, 2, device="meta"), listen="127.0.0.1:0")
