"""A vocoder's worker has no model for omnictl. The test platform cannot run one, so this is the core's side of it."""

import torch

import omnictl
from omnictl.shim import Engine, Model, Replica, Settings, Worker
from tests.conformance import refusal
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE


class Thinker(Model):
    def __init__(self):
        self.module = torch.nn.Linear(64, 64, bias=False)

    def catalog(self):
        return {"weight": torch.empty(64, 64, device="meta")}

    def load(self, tensors):
        for name, tensor in tensors:
            if name == "weight":
                self.module.weight.data.copy_(tensor)


class Pipeline(Engine):
    name, version, model, workers = "pipeline", "1", "tiny", 2

    def __init__(self, thinker):
        self._workers = [Worker({"thinker": thinker}), Worker({}, stage=1)]

    def run(self, command):
        return [call.result(DEADLINE) for call in [in_background(worker.execute, command) for worker in self._workers]]


def test_a_stage_without_weights_does_not_hinder_the_others():
    thinker = Thinker()
    replica = Replica(Pipeline(thinker), Settings(listen="127.0.0.1:0"))
    with replica, omnictl.connect(replica.address, timeout=DEADLINE) as fleet:
        for budget in (None, 4096):
            tensors = {"weight": torch.randn(64, 64)}
            fleet.update_weights(tensors, component="thinker", max_staging_bytes=budget)
            assert torch.equal(thinker.module.weight, tensors["weight"])
            assert fleet.verify(tensors, component="thinker").ok
        with refusal("UNKNOWN_COMPONENT", "thinker"):
            fleet.update_weights(tensors, component="code2wav")
