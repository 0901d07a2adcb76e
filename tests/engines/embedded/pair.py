"""A module of two numbers, which shows at once whether a step saw one version and one adapter."""

import torch

from omnictl.v1 import engine_service_pb2 as pb
from omnictl.v1.engine_service_pb2_grpc import EngineServiceStub
from tests.conformance import eventually
from tests.conformance.subject import channel


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(1, 1, bias=False)
        self.second = torch.nn.Linear(1, 1, bias=False)
        self.load_state_dict(weights(0))

    def read(self):
        return [self.first(torch.ones(1)).item(), self.second(torch.ones(1)).item()]

    def read_in_a_step(self, adapter=None):
        with self.server.step(adapter):
            return self.read()


def weights(value):
    return {f"{name}.weight": torch.full((1, 1), float(value)) for name in ("first", "second")}


def add_adapter(fleet, name, change, **options):
    tensors = {"first.lora_A.weight": torch.ones(1, 1), "first.lora_B.weight": torch.full((1, 1), float(change))}
    fleet.add_lora(name, tensors, config={"peft_type": "LORA", "r": 1, "lora_alpha": 1}, **options)


def wait_for(server, condition):
    with channel(server.address) as connection:
        stub = EngineServiceStub(connection)
        eventually(lambda: condition(stub.GetStatus(pb.GetStatusRequest()).replicas[0]), "the replica's state")


def updating(status):
    return status.state == pb.REPLICA_STATE_UPDATING
