"""Run by an installed omnictl's Python. It needs no extra, and prints the versions that it ran on."""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import omnictl

assert Path(omnictl.__file__).is_relative_to(sys.prefix), omnictl.__file__


def build():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 2, bias=False))


def save_file(tensors, path):
    """Writes fp32 tensors as safetensors, whose library omnictl does not install."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}
        data += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def holds(trainer):
    with server.step():
        served = module.state_dict()
        return all(torch.equal(served[name], value.bfloat16()) for name, value in trainer.state_dict().items())


module = build().bfloat16()
with omnictl.serve(module, listen="127.0.0.1:0") as server, omnictl.connect(server.address, timeout=120) as fleet:
    for budget in (None, None, 4096):
        trainer = build()
        report = fleet.update_weights(trainer, max_staging_bytes=budget)
        assert holds(trainer) and fleet.verify(trainer).ok
    assert report.replayed_bytes and not report.reloaded_bytes, report
    assert not fleet.verify(build()).ok

    try:
        fleet.update_weights({"0.bias": torch.full((64,), torch.nan)}, partial=True)
    except omnictl.Error as error:
        assert error.reason == "NOT_FINITE", error
    else:
        raise AssertionError("NaN was taken")
    assert holds(trainer)

    fleet.sleep(level=2)
    fleet.wake()
    with tempfile.TemporaryDirectory() as folder:
        save_file(trainer.state_dict(), Path(folder, "model.safetensors"))
        fleet.update_weights(omnictl.OnEngine(folder))
    assert holds(trainer)

    pair = {"2.lora_A.weight": torch.ones(1, 64), "2.lora_B.weight": torch.ones(2, 1)}
    fleet.add_lora("policy", pair, config={"peft_type": "LORA", "r": 1, "lora_alpha": 1})
    ones = torch.ones(64, dtype=torch.bfloat16)
    with server.step():
        base = module[2](ones)
    with server.step("policy"):
        torch.testing.assert_close(module[2](ones), base + 64)

    command = [Path(sys.executable).with_name("omnictl"), "status", "--json", "--to", server.address]
    [replica] = json.loads(subprocess.check_output(command, timeout=120))["replicas"]
    assert (replica["version"], replica["loras"][0]["name"]) == (4, "policy"), replica

print(json.dumps({package.name.lower(): package.version for package in importlib.metadata.distributions()}))
