"""Runs each block that has `<!-- run -->` above it, page by page and in order.

A page gets an embedded engine with a tiny Llama, which stands in for 127.0.0.1:7700, and a folder that holds
`checkpoint/` and `adapter/`. Its Python starts with `omnictl`, `torch`, a connected `fleet`, a `model` and a
`peft_model` that fit the engine, and a `module` with its `batches`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import omnictl
import omnictl_torch
from omnictl.shim import Settings
from tests import models
from tests.conformance.process import DEADLINE
from tests.system.manual.pages import PAGES, blocks


@pytest.mark.parametrize("page", [page for page in PAGES if any(block.runs for block in blocks(page))])
def test_the_marked_blocks_run(page, tmp_path, monkeypatch):
    marked = [block for block in blocks(page) if block.runs]
    if any("grpcurl " in block.code for block in marked) and not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed; conda-forge has it")
    shutil.copytree(models.checkpoint("llama", "b"), tmp_path / "checkpoint")
    shutil.copytree(models.adapter_folder("llama", "x"), tmp_path / "adapter")
    start = str(models.checkpoint("llama", "a"))
    with omnictl_torch.host(start, Settings(listen="127.0.0.1:0")) as server, omnictl.connect(server.address) as fleet:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("OMNICTL_TO", server.address)
        monkeypatch.setenv("PATH", str(Path(sys.prefix, "bin")), prepend=os.pathsep)
        names = {"omnictl": omnictl, "torch": torch, "fleet": fleet, "model": models.model("llama", "b")}
        names |= {"peft_model": models.peft_model("llama", "b", "x"), "module": torch.nn.Linear(2, 2)}
        names |= {"batches": torch.ones(2, 1, 2)}
        for block in marked:
            code = block.code.replace("127.0.0.1:7700", server.address)
            code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", start)
            if block.language == "python":
                names["fleet"] = fleet  # An earlier block may have closed a connection of that name.
                exec(compile(code, block.place, "exec"), names)
            else:
                argv = ["bash", "-euxo", "pipefail", "-c", code]
                done = subprocess.run(argv, capture_output=True, text=True, timeout=DEADLINE)
                assert done.returncode == 0, f"{block.place}\n{done.stdout}\n{done.stderr}"
