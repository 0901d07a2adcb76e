"""An engine of any tensors on any number of ranks, behind the real shim interfaces. Tests read its memory back."""

import contextlib
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import omnictl
from omnictl.shim import Engine, Model, Replica, Settings, Worker


def raw(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def random_like(specs, seed, device="cpu"):
    """`specs` has a (shape, dtype) for each name."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, (shape, dtype, *_) in specs.items():
        values = torch.randn(shape, generator=generator)
        tensors[name] = (values > 0 if dtype == torch.bool else values.abs() * 30).to(dtype).to(device)
    return tensors


def shard(tensor, spec, rank, ranks):
    """A third item of the spec is the dimension along which ranks share the tensor."""
    return tensor.tensor_split(ranks, spec[2])[rank] if len(spec) > 2 else tensor


class ToyModel(Model):
    def __init__(self, specs, rank, ranks, device):
        self.specs, self.rank, self.ranks = specs, rank, ranks
        self.module = torch.nn.Module()
        self.keys = {name: f"t{index}" for index, name in enumerate(specs)}
        for name, spec in specs.items():
            shape = shard(torch.empty(spec[0], device="meta"), spec, rank, ranks).shape
            self.module.register_buffer(self.keys[name], torch.zeros(shape, dtype=spec[1], device=device))
        #: Called before the rank runs a command, and at the end of a write.
        self.before = self.after = lambda: None

    def catalog(self):
        return {name: torch.empty(spec[0], dtype=spec[1], device="meta") for name, spec in self.specs.items()}

    def load(self, tensors):
        for name, tensor in tensors:
            getattr(self.module, self.keys[name]).copy_(shard(tensor, self.specs[name], self.rank, self.ranks))

    def finish(self, version, options):
        self.after()

    def held(self):
        return b"".join(raw(tensor.cpu()) for tensor in self.module.buffers())


class ToyEngine(Engine):
    name, version, model = "toy", "0", "toy"

    def __init__(self, specs, ranks, device):
        self.workers, self.pool = ranks, ThreadPoolExecutor(ranks)
        self.models = [ToyModel(specs, rank, ranks, device) for rank in range(ranks)]
        self.ranks = [Worker({"": model}, rank=model.rank, methods_of=model) for model in self.models]

    def run(self, command):
        def on(rank):
            self.models[rank].before()
            return self.ranks[rank].execute(command)

        return list(self.pool.map(on, range(self.workers)))

    def close(self):
        self.pool.shutdown(wait=False)


class Toy:
    """A replica in this process."""

    def __init__(self, specs, ranks=1, device="cpu", **settings):
        engine = ToyEngine(specs, ranks, device)
        self.specs, self.models = specs, engine.models
        self.replica = Replica(engine, Settings(**{"listen": "127.0.0.1:0", "methods": ["held"], **settings}))
        self.address = self.replica.address

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.replica.close()


@contextlib.contextmanager
def toy_process(specs, ranks=1, device="cpu", env=None):
    """A replica in a process of its own, which has its `address`."""
    plain = {name: [spec[0], str(spec[1]).removeprefix("torch."), *spec[2:]] for name, spec in specs.items()}
    command = [sys.executable, "-m", "tests.helpers.toy", json.dumps([plain, ranks, device])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            process.address = process.stdout.readline().strip()
            yield process
        finally:
            process.kill()


def assert_holds(address, specs, tensors):
    """Every rank's memory has exactly its share of `tensors`."""
    with omnictl.connect(address) as fleet:
        results = fleet.call("held")
    for result in results:
        shares = (
            shard(tensors[name].cpu().to(spec[1]), spec, result.rank, len(results)) for name, spec in specs.items()
        )
        same = result.value == b"".join(map(raw, shares))
        assert same, f"rank {result.rank} holds other values"


if __name__ == "__main__":
    plain, ranks, device = json.loads(sys.argv[1])
    toy = Toy({name: (spec[0], getattr(torch, spec[1]), *spec[2:]) for name, spec in plain.items()}, ranks, device)
    print(toy.address, flush=True)
    time.sleep(600)
