"""The processes of a small fleet. Every weight equals its version, so an answer shows what it was computed from."""

import contextlib
import json
import os
import socket
import threading
import time
from pathlib import Path

import torch

import omnictl
from omnictl import transaction
from omnictl.client import connections
from omnictl.gateway.server import Gateway
from omnictl.shim import Engine, Replica, Settings, Worker
from tests.helpers.toy import ToyModel

SPECS = {f"w{index}": ((64, 64), torch.float32, 0) for index in range(16)}
RANKS = 2
LEASE_SECONDS = 6.0


def reach(folder, phase):
    """Sends the signal that the test has planned for this phase, once, from the very place."""
    plan = Path(folder, f"strike-{phase}")
    with contextlib.suppress(FileNotFoundError):
        struck = plan.rename(plan.with_name("struck"))
        os.kill(*json.loads(struck.read_text()))


def keep_asking(folder, name, ask):
    """Logs each answer as its version and the distinct weights that it saw."""
    with open(Path(folder, f"answers-{name}-{os.getpid()}"), "a", buffering=1) as log:
        while True:
            with contextlib.suppress(omnictl.Error, EOFError, OSError):
                log.write(json.dumps(ask()) + "\n")
            time.sleep(0.02)


def distinct(module):
    return torch.cat([tensor.flatten() for tensor in module.buffers()]).unique().tolist()


class Shard(ToyModel):
    def __init__(self, folder, rank):
        super().__init__(SPECS, rank, RANKS, "cpu")
        self.folder = folder

    def check(self, options):
        if self.rank:
            reach(self.folder, "prepare")
        return False

    def finish(self, version, options):
        if self.rank:
            reach(self.folder, "apply")


def worker(folder, rank, pipe):
    model = Shard(folder, rank)
    rank = Worker({"": model}, rank=rank)
    with contextlib.suppress(EOFError, OSError):
        while True:
            command = pipe.recv()
            pipe.send(rank.execute(command) if command else distinct(model.module))


class Sharded(Engine):
    """Its ranks are processes, which it steps and commands in turn."""

    name, version, model, workers = "sharded", "1", "constants", RANKS

    def __init__(self, folder, pipes):
        self.folder, self.pipes, self.turn = folder, pipes, threading.Lock()

    def run(self, command):
        with self.turn:
            try:
                for pipe in self.pipes:
                    pipe.send(command)
                return [pipe.recv() for pipe in self.pipes]
            except (EOFError, OSError):
                for pipe in self.pipes:  # the survivors' replies would be out of step
                    pipe.close()
                raise

    def label(self, version):
        reach(self.folder, "hold")


def sharded(folder, pipes, settings):
    engine = Sharded(folder, pipes)
    replica = Replica(engine, Settings(**settings))

    def ask():
        with replica.gate.enter() as ticket:
            seen = engine.run(b"")
            time.sleep(0.02)
            return ticket.version, sorted({value for values in seen + engine.run(b"") for value in values})

    keep_asking(folder, "sharded", ask)


def embedded(folder, settings):
    module = torch.nn.Module()
    for name, (shape, *_) in SPECS.items():
        module.register_buffer(name, torch.zeros(shape))
    server = omnictl.serve(module, **settings)

    def ask():
        with server.request():
            with server.step() as version:
                seen = distinct(module)
            time.sleep(0.02)
            with server.step():
                return version, sorted({*seen, *distinct(module)})

    keep_asking(folder, "embedded", ask)


def gateway(targets, settings):
    Gateway(targets, Settings(**settings)).wait()


def relay(listen, target):
    """Forwards connections between two unix sockets. While it is stopped, every byte is held up without a word."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    with socket.create_server(listen, family=socket.AF_UNIX) as listener:
        while True:
            near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
            if far.connect_ex(target):
                near.close()
                continue
            for ends in ((near, far), (far, near)):
                threading.Thread(target=pump, args=ends, daemon=True).start()


def trainer(folder, address, pipe):
    """Sends each version that it is asked for, and answers with the error, if any."""
    transaction.LEASE_SECONDS = connections.LEASE_SECONDS = LEASE_SECONDS

    def tensors(version):
        for index, (name, (shape, *_)) in enumerate(SPECS.items()):
            if index == 12:
                reach(folder, "transfer")
            yield name, torch.full(shape, float(version))

    with omnictl.connect(address, timeout=120) as fleet:
        while True:
            version, streamed = pipe.recv()
            source, budget = (tensors(version), 1 << 15) if streamed else (dict(tensors(version)), None)
            try:
                fleet.update_weights(source, version=version, max_staging_bytes=budget)
                pipe.send(None)
            except omnictl.Error as error:
                pipe.send((error.reason, error.message))
