"""How `auto` reaches a GPU of the trainer's host: by CUDA IPC, else by NCCL, else through pinned host memory.

On one GPU each failure is forced, and NCCL takes the two processes for two hosts. The last tests need two GPUs.
"""

import os

import pytest
import torch

from omnictl.transport import cuda, cuda_ipc, nccl, trial
from tests.system.network.actors import WAYS, Trainer
from tests.system.network.hosts import Actor, Host, nccl_host
from tests.system.network.transfers import World

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class Hampered(Trainer):
    def refuse_handles(self):
        cuda_ipc.export = lambda _allocation: os.urandom(64)

    def lend_other_memory(self):
        """The worker maps something, but not what the trainer writes."""
        export, other = cuda_ipc.export, cuda.allocate(1 << 20, torch.device("cuda", 0))
        cuda_ipc.export = lambda _allocation: export(other)

    def refuse_nccl(self):
        def connect(_pair, _handshake):
            raise RuntimeError("unhandled system error")

        nccl.Nccl._connect = connect

    def stall_nccl(self):
        nccl.Nccl._move, trial.PROOF_SECONDS = lambda pair, _buffer: pair.wait_until_ended(), 3


def trainer_of(world, engine, faults=(), device="cuda:0", env=()):
    trainer = world.enter_context(Actor(Host(), Hampered, [engine.address()], device, env=dict(env)))
    for fault in faults:
        getattr(trainer, fault)()
    return trainer


def check_updates(trainer, engine, transport):
    for seed, (way, iterable) in enumerate([(way, iterable) for way in WAYS for iterable in (False, True, True)], 1):
        assert trainer.update(seed, iterable=iterable, **WAYS[way]).transport == transport
        assert engine.serves(seed)
    assert engine.served_only(*range(seed + 1))


@pytest.mark.parametrize(
    ("faults", "env", "transport", "why"),
    [
        ((), {}, "cuda-ipc", "the trainer's GPU"),
        (("refuse_handles",), {}, "nccl", "cuIpcOpenMemHandle"),
        (("lend_other_memory",), {}, "nccl", "other bytes arrived"),
        (("refuse_handles", "refuse_nccl"), {}, "shm", "unhandled system error"),
        (("refuse_handles", "stall_nccl"), {}, "shm", "nccl failed its trial"),
        (("refuse_handles",), {"NCCL_CUMEM_ENABLE": "0"}, "shm", "only the trainer has NCCL_CUMEM_ENABLE=0"),
    ],
)
def test_auto_falls_back_by_itself(faults, env, transport, why):
    with World([Host()], "cuda:0", nccl_host) as world:
        engine = world.engine(Host())
        trainer = trainer_of(world, engine, faults, env=nccl_host() | env)
        check_updates(trainer, engine, transport)
        [route] = trainer.doctor("--json")[1]["workers"]
        assert route["transport"] == transport and why in route["why"]


@two_gpus
@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize("faults", [(), ("refuse_handles",), ("refuse_handles", "refuse_nccl")])
def test_a_worker_on_another_gpu_is_reached(faults, isolated):
    """An `isolated` process sees only its own GPU, as under Ray."""
    first = "cuda-ipc" if torch.cuda.can_device_access_peer(1, 0) else "nccl"
    with World([Host()], "cuda:0" if isolated else "cuda:1") as world:
        engine = world.engine(Host(), env={"CUDA_VISIBLE_DEVICES": "1"} if isolated else {})
        trainer = trainer_of(world, engine, faults, env={"CUDA_VISIBLE_DEVICES": "0"} if isolated else {})
        check_updates(trainer, engine, (first, "nccl", "shm")[len(faults)])
        assert engine.gpus_with_a_context() == [0 if isolated else 1]
