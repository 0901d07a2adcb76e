"""Trainers and engines end with their own exit status while they hold each other's GPU memory, or a communicator."""

import pytest
import torch

from tests.system.faults.programs import Program
from tests.system.network.hosts import nccl_host

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("transport", ["cuda-ipc", "nccl"]),
]

ENGINE = """
import torch

model = torch.nn.Linear(4096, 4096, bias=False, device="cuda").requires_grad_(False)
server = omnictl.serve(model, listen="127.0.0.1:0")
print(server.address, flush=True)
input()
assert model.weight.eq(2).all()
"""
TRAINER = """
import torch

def weights(value):
    return {"weight": torch.full((4096, 4096), float(value), device="cuda")}

transport = os.environ["TRANSPORT"]
fleet = omnictl.connect(os.environ["ENGINE"])
assert fleet.update_weights(weights(1), transport=transport).transport == transport
"""


def trainer_of(engine, transport, code):
    address = engine.stdout.readline().strip()
    return Program(TRAINER, code, env={**nccl_host(), "ENGINE": address, "TRANSPORT": transport})


@pytest.mark.parametrize(
    "code",
    [
        "with fleet: fleet.update_weights(weights(2), transport=transport)",
        "fleet.update_weights(iter(weights(2).items()), transport=transport)",
        "fleet.start_update(weights(2), transport=transport)",
    ],
    ids=["closed", "left open", "in the background"],
)
def test_a_trainer_exits_after_an_update(transport, code):
    with Program(ENGINE, env=nccl_host()) as engine, trainer_of(engine, transport, code) as trainer:
        assert trainer.finish() == (0, "")
        assert engine.finish() == (0, "")


@pytest.mark.parametrize("ending", ["server.close()", "pass"], ids=["closed", "left open"])
def test_an_engine_exits_while_an_update_is_prepared(transport, ending):
    code = """
        fleet.update_weights(weights(2), transport=transport)
        with fleet.prepare(weights(3), transport=transport):
            print("prepared", flush=True)
            input()
    """
    with Program(ENGINE, ending, env=nccl_host()) as engine, trainer_of(engine, transport, code) as trainer:
        assert trainer.stdout.readline() == "prepared\n", trainer.finish()
        assert engine.finish() == (0, "")
        status, errors = trainer.finish()
    assert status == 0 and all(line.startswith("omnictl lost") for line in errors.splitlines()), errors
