"""Runs low_precision.py with the real libraries. They stay out of the environment, where they slow every import."""

import os
import subprocess
import sys
from pathlib import Path

LIBRARIES = ["bitsandbytes==0.51.0", "torchao==0.18.0"]


def test_qlora_and_float8_trainers(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([*install, *LIBRARIES], check=True, timeout=600)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path)]))
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("low_precision.py")]
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
