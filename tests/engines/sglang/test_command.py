"""What `omnictl launch` makes of SGLang's and sglang-omni's command lines, and what it refuses before a model loads."""

import os
import socket
import subprocess
import sys
import venv

import pytest

import omnictl_sglang
from tests.conformance import free_port, refusal
from tests.conformance.process import DEADLINE
from tests.engines.sglang.subject import environment, under_omnictl, warm

#: Whatever tried to load it would fail with another message.
MODEL = ["--model-path", "/no/such/model"]


def launch(command, **env):
    return omnictl_sglang.launch(command.split(), {"PATH": os.path.dirname(sys.executable), **env})


@pytest.mark.parametrize(
    ("command", "ours"),
    [
        ("sglang serve --port 1", "omnictl_sglang serve"),
        ("python3 -m sglang.launch_server --port 1", "omnictl_sglang launch_server"),
        ("sgl-omni serve --port 1", "omnictl_sglang.omni serve"),
        ("sglang serve --model-type omni --port 1", "omnictl_sglang.omni serve"),
        ("sglang serve --port 1 --model-type=omni", "omnictl_sglang.omni serve"),
        ("python3 -m sglang_omni.cli serve --port 1", "omnictl_sglang.omni serve"),
    ],
)
def test_each_way_to_start_a_server_runs_through_the_shim(command, ours):
    argv, _ = launch(command)
    assert argv[1:] == f"-m {ours} --port 1".split()


def test_the_plugin_joins_a_users_list_and_other_commands_are_left_alone():
    _, env = launch("sglang serve model", SGLANG_PLUGINS="theirs")
    assert env["SGLANG_PLUGINS"] == "theirs,omnictl"
    assert launch("vllm serve model") is launch("sglang version") is None


def test_an_engine_in_an_environment_without_omnictl_is_refused(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with refusal("INVALID_ARGUMENT", str(tmp_path), "install omnictl"):
        launch(f"{tmp_path}/bin/python -m sglang.launch_server")


def failure(folder, command, listen=None, **env):
    argv = [*under_omnictl(listen or f"127.0.0.1:{free_port()}"), *command, *MODEL, "--host", "127.0.0.1"]
    env = {**os.environ, **environment(folder), **env}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(argv, env=env, cwd=folder, capture_output=True, text=True, timeout=4 * DEADLINE)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


@pytest.mark.parametrize("program", ["sglang", "sgl-omni"])
def test_a_bad_or_taken_address_is_refused(tmp_path, program):
    assert "HOST:PORT" in failure(tmp_path, [program, "serve"], "7700")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure(tmp_path, [program, "serve"], f"127.0.0.1:{taken.getsockname()[1]}")


@pytest.mark.parametrize(
    ("program", "package", "wanted"), [("sglang", "sglang", "0.5.22 to 1.0"), ("sgl-omni", "sglang_omni", "0.1.9")]
)
def test_another_version_is_refused_with_the_one_to_install(tmp_path, program, package, wanted):
    (tmp_path / f"{package}.py").write_text('__version__ = "0.0.1"')
    message = failure(tmp_path, [program, "serve"], PYTHONPATH=str(tmp_path))
    assert "0.0.1 lacks" in message and wanted in message


def test_a_server_that_omnictl_cannot_control_is_refused_however_it_is_asked_for(tmp_path):
    (tmp_path / "server.yaml").write_text("pp-size: 2")
    serve, module = ["sglang", "serve"], ["python", "-m", "sglang.launch_server"]
    assert "without --pp-size" in failure(tmp_path, [*serve, "--config", "server.yaml"], **warm().env)
    assert "without SGLANG_RUST_SERVER" in failure(tmp_path, module, SGLANG_RUST_SERVER="1", **warm().env)
    assert "diffusion server" in failure(tmp_path, [*serve, "--model-type", "diffusion"], **warm().env)
