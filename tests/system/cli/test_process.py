"""What only a process of its own can show: imports, signals and a terminal."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from omnictl.settings import Settings, to_env
from tests.conformance.process import DEADLINE
from tests.system.cli.policy import output, save_checkpoint

OMNICTL = [sys.executable, "-m", "omnictl"]


def test_mistakes_and_commands_that_move_no_tensors_do_not_import_torch(engine, tmp_path):
    commands = ["status", "pause", "resume", "sleep", "wake", "call answer", "lora list", "history"]
    commands.append(f"push --on-engine {save_checkpoint(tmp_path / 'new', 1)}")
    script = f"""
import sys
from omnictl.cli import main
for command in {commands}:
    assert main(command.split()) == 0, command
    assert "torch" not in sys.modules, command
for mistake in ["push /absent", "lora add a /absent", "doctor --to unix:/absent", "serve /absent --listen 127.0.0.1:0"]:
    assert main(mistake.split()) == 1, mistake
    assert "torch" not in sys.modules, mistake
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=DEADLINE)
    assert engine.answer() == output(1)


@pytest.mark.timeout(DEADLINE)
def test_watch_prints_each_change_until_it_is_terminated(engine, run):
    with subprocess.Popen([*OMNICTL, "status", "--watch", "--json"], stdout=subprocess.PIPE, text=True) as watch:
        try:
            states = (json.loads(line)["replicas"][0]["state"] for line in watch.stdout)
            assert next(states) == "serving"
            run("pause")
            assert "paused" in states
            run("resume")
            assert "serving" in states
            watch.send_signal(signal.SIGTERM)
            assert watch.wait() == 0
        finally:
            watch.kill()


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_json(engine, tmp_path):
    argv = [*OMNICTL, "push", save_checkpoint(tmp_path / "new", 1), "--json"]
    screen, terminal = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=terminal) as push:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:  # EIO at the end
            while chunk := reader.read(4096):
                shown += chunk
        assert json.load(push.stdout)["version"] == 1
    assert b"Pushing" in shown and b"128 B of 128 B" in shown


@pytest.mark.timeout(DEADLINE)
def test_a_launched_engine_logs_each_update_on_stderr(run, refused, tmp_path, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s')}/engine"
    script = f"""
import sys, omnictl
from tests.system.cli.policy import Policy
with omnictl.serve(Policy(0), listen={address!r}):
    print(flush=True)
    sys.stdin.read()
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | to_env(Settings()), text=True, **pipes
    ) as engine:
        engine.stdout.readline()
        push = "push", save_checkpoint(tmp_path / "new", 1), "--to", address, "--version", 4
        run(*push, "--update-id", "step-4")
        refused("STALE_VERSION", *push)
        applied, stale = [line for line in engine.communicate()[1].splitlines() if ": update " in line]
    assert "INFO" in applied and "'step-4' made version 4" in applied
    assert "WARNING" in stale and "STALE_VERSION" in stale
