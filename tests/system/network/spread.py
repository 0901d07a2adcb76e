"""A tensor-parallel engine whose ranks may be on different hosts, and a trainer's rank that holds rows of its model."""

import contextlib
import os
import socket
import threading
import time
import uuid
from multiprocessing.connection import Client, Listener

import torch

import omnictl
from omnictl.shim import Engine, Replica, Settings, Worker
from omnictl.transport import network
from tests.helpers.toy import ToyModel, shard
from tests.system.network.actors import TOKEN
from tests.system.network.hosts import DEADLINE, Actor, together


def layers(count, width):
    """Each has a matrix that ranks share by row, one that they share by column, and a norm that all hold."""
    kinds = {"up": ((width, width), torch.float32, 0), "down": ((width, width), torch.float32, 1)}
    kinds["norm"] = ((width,), torch.float32)
    return {f"{layer}.{kind}": spec for layer in range(count) for kind, spec in kinds.items()}


def size_of(specs, rank=0, ranks=1):
    return sum(
        shard(torch.empty(spec[0], dtype=spec[1], device="meta"), spec, rank, ranks).nbytes for spec in specs.values()
    )


def values(specs, seed):
    """Quick to make, and different in every element, tensor and seed."""
    for index, (name, (shape, dtype, *_)) in enumerate(specs.items()):
        yield name, torch.arange(torch.Size(shape).numel(), dtype=dtype).view(shape) + 1000 * index + seed


class Rank:
    """It takes its engine's commands on a unix socket, which other network namespaces can reach too."""

    def __init__(self, specs, rank, ranks, path, host_name):
        torch.set_num_threads(1)
        socket.gethostname = lambda: host_name
        self._model = ToyModel(specs, rank, ranks, "cpu")
        self._worker, self._listener = Worker({"": self._model}, rank=rank), Listener(path)
        threading.Thread(target=self._obey, daemon=True).start()

    def started(self):
        return True

    def lead(self, paths, listen, **settings):
        """Starts the replica in this process, and returns its address."""
        self._replica = Replica(_Spread(paths), Settings(listen=listen, token=TOKEN, **settings))
        return self._replica.address

    def ready(self):
        return not self._replica.not_ready

    def holds(self, seed):
        model = self._model
        return all(
            torch.equal(
                getattr(model.module, model.keys[name]), shard(tensor, model.specs[name], model.rank, model.ranks)
            )
            for name, tensor in values(model.specs, seed)
        )

    def _obey(self):
        while True:
            with self._listener.accept() as connection, contextlib.suppress(EOFError):
                while True:
                    connection.send_bytes(self._worker.execute(connection.recv_bytes()))


class _Spread(Engine):
    name, version, model = "spread", "0", "toy"

    def __init__(self, paths):
        self.workers, self._ranks = len(paths), [Client(path) for path in paths]

    def run(self, command):
        for rank in self._ranks:
            rank.send_bytes(command)
        return [rank.recv_bytes() for rank in self._ranks]


class Spread:
    """One replica, with a rank on each of `hosts`."""

    def __init__(self, stack, folder, hosts, specs, kind=Rank, listen=None, **settings):
        paths = [f"{folder}/{uuid.uuid4().hex[:8]}" for _ in hosts]
        self.ranks = [
            stack.enter_context(Actor(host, kind, specs, rank, len(hosts), path, f"host-{host.number}"))
            for rank, (host, path) in enumerate(zip(hosts, paths, strict=True))
        ]
        together(self.ranks, "started")
        self.address = self.ranks[0].lead(paths, listen or f"{hosts[0].ipv4}:0", **settings)

    def holds(self, seed):
        return all(together(self.ranks, "holds", seed))


class Owner:
    """With others, it has some rows of each tensor, as under FSDP."""

    def __init__(self, specs, folder=None, rank=0, size=1, bucket=None):
        torch.set_num_threads(1)
        self._specs, self._mesh = specs, None
        if bucket:
            network.LARGEST_BUCKET["cpu"] = bucket
        if size > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
            self._mesh = torch.distributed.init_device_mesh("cpu", (size,))

    def connect(self, addresses):
        self._fleet = omnictl.connect(*addresses, token=TOKEN, timeout=DEADLINE)
        self._fleet.wait_ready(serving=False)

    def step(self, seed):
        self._tensors = {name: self._own_rows(tensor) for name, tensor in values(self._specs, seed)}

    def update(self, seed=None, iterable=False, fault=None, **options):
        """`fault` is a pid and a signal for it, for when half has been packed."""
        faults = [fault] if fault else []

        def progress(done, total):
            if faults and done >= total // 2:
                self.fault_time = time.monotonic()
                os.kill(*faults.pop())

        if seed is not None:
            self.step(seed)
        source = iter(self._tensors.items()) if iterable else self._tensors
        return self._fleet.update_weights(source, progress=progress, **options)

    def fleet(self, method, *args, **kwargs):
        return getattr(self._fleet, method)(*args, **kwargs)

    def _own_rows(self, tensor):
        from torch.distributed.tensor import DTensor, Shard

        if self._mesh is None:
            return tensor
        rows = tensor.chunk(self._mesh.size())[self._mesh.get_local_rank()].clone()
        return DTensor.from_local(rows, self._mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride())
