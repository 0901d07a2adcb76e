"""Three replicas, a gateway and a writer, each a process that uses only the public API.

Every write fills its tensors from a number of its own, its stamp, so an engine's memory tells which writes it holds.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import omnictl
import omnictl.cli
from tests.helpers.forks import forks

LAYERS = 6
PATIENCE = 120
LEASE_SECONDS = 4.0
TORN = -1
_RAMP = torch.arange(64 * 64.0).view(64, 64) / 4096


def weights(stamp, layers=range(LAYERS)):
    return {f"{layer}.weight": _RAMP + stamp for layer in layers}


def module_of(stamp):
    module = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(LAYERS)))
    module.load_state_dict(weights(stamp))
    return module


def stamps_in(module):
    stamps = [float(layer.weight.data[0, 0]) for layer in module]
    return [int(s) if torch.equal(layer.weight, _RAMP + s) else TORN for s, layer in zip(stamps, module, strict=True)]


class Process:
    """Runs a function that answers each message on its pipe."""

    def __init__(self, function, *args):
        self._pipe, end = forks.Pipe()
        self._process = forks.Process(target=_run, args=(function, end, *args), daemon=True)
        self._process.start()
        end.close()
        self.receive()

    def send(self, *message):
        self._pipe.send(message)

    def receive(self):
        assert self._pipe.poll(PATIENCE), "a process hangs"
        return self._pipe.recv()

    def ask(self, *message):
        self.send(*message)
        return self.receive()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def alive(self):
        return self._process.is_alive()

    def kill(self):
        self._process.kill()
        self._process.join()


def _run(function, *args):
    for name, module in list(sys.modules.items()):  # a dead writer's lease is waited for
        if name.startswith("omnictl") and "LEASE_SECONDS" in vars(module):
            module.LEASE_SECONDS = LEASE_SECONDS
    with contextlib.suppress(EOFError):
        function(*args)


def gateway(pipe, address, replicas):
    pipe.send(None)
    omnictl.cli.main(["gateway", "--listen", address, *(word for to in replicas for word in ("--to", to))])


def replica(pipe, address, log):
    """Logs what its requests see, whenever that changes. Answers "look" with what one more sees, if it is let in."""
    module = module_of(0)
    server = omnictl.serve(module, listen=address)

    async def request(seconds=0.0):
        async with server.request():
            async with server.step() as version:
                first = stamps_in(module)
            await asyncio.sleep(seconds)
            async with server.step() as later:
                return [version, first, later, stamps_in(module)]

    async def adapter():
        with contextlib.suppress(omnictl.Error):
            async with server.step("policy"):
                unit = torch.eye(64)[0]
                return round(float((module[0](unit) - module[0].weight @ unit).detach()[0]))

    async def traffic():
        last = None
        with open(log, "a", buffering=1) as file:
            while True:
                with contextlib.suppress(omnictl.Error):
                    if (answer := await request(0.01)) != last:
                        file.write(json.dumps(last := answer) + "\n")
                await asyncio.sleep(0.01)

    async def look(seconds):
        try:
            version, stamps, *_ = await asyncio.wait_for(request(), seconds)
            return version, tuple(stamps), await asyncio.wait_for(adapter(), seconds)
        except (omnictl.Error, asyncio.TimeoutError) as error:
            return repr(error)

    def slow(seconds):
        with contextlib.suppress(omnictl.Error), server.request():
            admitted.set()
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                with server.step():
                    time.sleep(0.02)
        admitted.set()

    threading.Thread(target=asyncio.run, args=(traffic(),), daemon=True).start()
    pipe.send(None)
    while True:
        match pipe.recv():
            case "look", seconds:
                pipe.send(asyncio.run(look(seconds)))
            case ("memory",):
                pipe.send(tuple(stamps_in(module)))
            case "slow request", seconds:
                admitted = threading.Event()
                threading.Thread(target=slow, args=(seconds,), daemon=True).start()
                pipe.send(admitted.wait(5))


MISTAKES = {
    "NOT_FINITE": lambda tensors: tensors["3.weight"][5, 5].fill_(torch.inf),
    "SHAPE_MISMATCH": lambda tensors: tensors.update({"4.weight": torch.ones(64, 63)}),
    "UNKNOWN_TENSOR": lambda tensors: tensors.update({"v_head.weight": torch.ones(1, 64)}),
    "MISSING_TENSOR": lambda tensors: tensors.pop("5.weight"),
    "DTYPE_MISMATCH": lambda tensors: tensors.update({"2.weight": torch.ones(64, 64, dtype=torch.int32)}),
}


def _source(folder, form, stamp, layers=range(LAYERS), mistake=None, breaks_at=None):
    tensors = weights(stamp, layers)
    if mistake:
        MISTAKES[mistake](tensors)

    def slowly():
        buffer = torch.empty(64, 64)
        for index, (name, tensor) in enumerate(tensors.items()):
            time.sleep(0.005)
            if index == breaks_at:
                raise RuntimeError("the trainer's generator broke")
            yield name, buffer.copy_(tensor) if not mistake else tensor

    if form in ("file", "engine's file"):
        save_file(tensors, path := Path(folder, f"{stamp}.safetensors"))
        return path if form == "file" else omnictl.OnEngine(path)
    return module_of(stamp) if form == "module" else slowly() if form == "generator" else tensors


def writer(pipe, folder, addresses):
    """Answers each call twice: when it begins, and with its value or its error. SIGINT interrupts only a call."""

    def interrupt(*_):
        if calling:
            calling.clear()
            raise KeyboardInterrupt

    def call(fleet, method, source, options):
        if method == "add_lora":
            halves = {"0.lora_A.weight": torch.ones(1, 64), "0.lora_B.weight": torch.full((64, 1), float(source))}
            return fleet.add_lora("policy", halves, config={"r": 1, "lora_alpha": 1}, **options)
        if method == "prepare":
            with fleet.prepare(source, **options):
                return None
        return getattr(fleet, method)(*([] if source is None else [source]), **options)

    calling = []
    signal.signal(signal.SIGINT, interrupt)
    fleet = omnictl.connect(*addresses, timeout=PATIENCE / 2)
    pipe.send(None)
    while True:
        method, source, options = pipe.recv()
        source = _source(folder, **source) if isinstance(source, dict) else source
        pipe.send("begun")
        try:
            try:
                calling.append(True)
                outcome = call(fleet, method, source, options)
            finally:
                calling.clear()
        except omnictl.Error as error:
            outcome = error
        except KeyboardInterrupt:
            outcome = "interrupted"
        pipe.send(outcome)
