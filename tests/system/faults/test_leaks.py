"""A long run leaves the trainer, the gateway and the replica as it found them."""

import gc
import os
import sys
import threading
from pathlib import Path

import torch

import omnictl
from omnictl import ledger
from omnictl.gateway.server import Gateway
from omnictl.replica import state
from omnictl.settings import Settings
from tests.system.faults.site import in_process

UPDATES, SWAPS = 1000, 200
WIDTH, RANK = 256, 32
LORA = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["0"]}


def usage():
    gc.collect()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    shared = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:" in line]
    return {
        "resident bytes": int(status["VmRSS"].split()[0]) * 1024,
        "python blocks": sys.getallocatedblocks(),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": len(shared),
    }


def long_run():
    """In a process of its own, so that nothing else moves the figures."""
    state._REMEMBERED = ledger._REMEMBERED = 64  # so that these histories are full before the first reading
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    with (
        omnictl.serve(model, listen="127.0.0.1:0") as server,
        Gateway([server.address], Settings(listen="127.0.0.1:0")) as gateway,
        omnictl.connect(gateway.address) as fleet,
    ):

        def run(updates):
            for step in range(updates):
                weights = {name: torch.full(shape, float(step)) for name, shape in shapes.items()}
                source, budget = (iter(weights.items()), 1 << 18) if step % 10 == 0 else (weights, None)
                report = fleet.update_weights(source, max_staging_bytes=budget, keep_previous=step % 7 == 0)
                if step % (UPDATES // SWAPS) == 0:
                    pair = {"0.lora_A.weight": torch.rand(RANK, WIDTH), "0.lora_B.weight": torch.rand(WIDTH, RANK)}
                    fleet.add_lora("policy", pair, config=LORA)
                with server.step("policy") as version:
                    assert (version, model[1].bias[0].item()) == (report.version, step)
            return usage()

        return run(100), run(UPDATES)


def test_1000_updates_and_200_adapter_swaps_leak_nothing():
    before, after = in_process(long_run)
    growth = {name: after[name] - before[name] for name in before}
    # One update's weights are 512 KiB, and one adapter is 64 KiB. Pools start a thread when calls happen to overlap.
    allowed = {"resident bytes": 8 << 20, "python blocks": 3000, "threads": 12, "descriptors": 4, "shared mappings": 2}
    assert {name: grown for name, grown in growth.items() if grown > allowed[name]} == {}, growth
