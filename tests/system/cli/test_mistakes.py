"""A new user's mistakes each get one line that says what to do."""

import http.server
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import omnictl
import omnictl_torch
from omnictl.settings import Settings
from tests import models
from tests.conformance.process import DEADLINE, free_port
from tests.system.cli.policy import output, save_adapter, save_checkpoint


@pytest.fixture(autouse=True)
def _sigterm_still_ends_pytest(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_an_address_where_nothing_listens(refused, run):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        line = refused("UNREACHABLE", "status", "--to", address)
        assert address in line and "omnictl launch" in line
        assert run("pause", "--to", address, "--json", status=1).json["error"]["reason"] == "UNREACHABLE"


def test_a_socket_that_is_not_there(refused):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        assert "no such socket" in refused("UNREACHABLE", "status", "--to", f"unix:{folder}/absent")
        assert "folder" in refused("INVALID_ARGUMENT", "serve", "model", "--listen", f"unix:{folder}/absent/socket")


def test_the_engines_http_port(refused):
    class Quiet(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            line = refused("UNREACHABLE", "status", "--to", f"127.0.0.1:{server.server_port}")
            assert "HTTP port" in line and "omnictl launch" in line
            waited = refused(
                "UNREACHABLE", "status", "--wait", "--timeout", 60, "--to", f"127.0.0.1:{server.server_port}"
            )
            assert "timed out" not in waited
        finally:
            server.shutdown()


@pytest.mark.parametrize("command", [["status"], ["status", "--wait"], ["push", "."]])
def test_some_other_grpc_server(refused, command):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        assert "--listen" in refused("UNIMPLEMENTED", *command, "--to", f"127.0.0.1:{port}")
    finally:
        server.stop(0)


@pytest.mark.parametrize(
    "address", ["http://127.0.0.1:8000", "localhost", "7700", "127.0.0.1 :7700", "127.0.0.1:77000"]
)
def test_what_is_not_an_address(refused, address):
    assert "HOST:PORT" in refused("INVALID_ARGUMENT", "status", "--to", address)


def test_addresses_in_a_list():
    with pytest.raises(omnictl.Error, match="one string"):
        omnictl.connect(["127.0.0.1:1"])


def test_the_wrong_model(engine, refused, tmp_path):
    assert "model" in refused("UNKNOWN_TENSOR", "push", models.checkpoint("llama", "a")).rpartition(";")[2]
    line = refused("SHAPE_MISMATCH", "push", save_checkpoint(tmp_path / "wide", 1, width=5))
    assert "first.weight" in line and "5, 5" in line and "4, 4" in line
    assert engine.answer() == output(0)


def test_the_wrong_kind_of_path(engine, refused, tmp_path):
    assert "hf download" in refused("BAD_CHECKPOINT", "push", "organisation/model")
    assert "lora add" in refused("BAD_CHECKPOINT", "push", save_adapter(tmp_path / "adapter"))
    assert "push" in refused("BAD_ADAPTER", "lora", "add", "policy", save_checkpoint(tmp_path / "weights", 1))
    assert "--config" in refused("INVALID_ARGUMENT", "lora", "add", "a", tmp_path, "--config", tmp_path / "absent")


def test_serving_what_is_not_a_models_folder(refused, tmp_path):
    serve = "serve", "--listen", "127.0.0.1:0"
    assert "hub id" in refused("BAD_CHECKPOINT", *serve, tmp_path / "absent")
    assert "hub id" in refused("BAD_CHECKPOINT", *serve, save_checkpoint(tmp_path / "new", 1) / "model.safetensors")
    assert "config.json" in refused("BAD_CHECKPOINT", *serve, tmp_path / "new")
    assert "lora add" in refused("BAD_CHECKPOINT", *serve, save_adapter(tmp_path / "adapter"))
    (tmp_path / "new/config.json").write_text("{")
    assert "cannot load" in refused("BAD_CHECKPOINT", *serve, tmp_path / "new")
    assert "--device" in refused("INVALID_ARGUMENT", *serve, tmp_path / "new", "--device", "gpu")


def test_wrong_arguments_of_generate(run):
    with omnictl_torch.host(models.checkpoint("llama", "a"), Settings(listen="127.0.0.1:0")) as server:
        call = "call", "--to", server.address, "generate", "hello", "-k"
        for wrong in ("seed=abc", "adapter=7", "temperature=-1", "max_new_tokens=0"):
            line = run(*call, wrong, status=1).err
            assert wrong.partition("=")[0] in line and "[INVALID_ARGUMENT]" in line
        run(*call, "max_new_tokens=1")


@pytest.mark.parametrize("command", [["demo"], ["serve", "model", "--listen", "127.0.0.1:0"]])
def test_a_missing_extra(refused, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install '.[transformers]'" in refused("UNIMPLEMENTED", *command)


@pytest.mark.parametrize("command", [["serve", "/absent"], ["launch", "--", "vllm", "serve", "/absent"]])
def test_a_bad_listen_is_refused_before_the_model_is_looked_at(engine, refused, tmp_path, command):
    absent = tmp_path / "absent"
    for flags, advice in [
        (["--listen", "7700"], "HOST:PORT"),
        (["--listen", "0.0.0.0:0"], "OMNICTL_TOKEN"),
        (["--listen", engine.address], "in use"),
        (["--listen", engine.address.replace("127.0.0.1", "localhost")], "in use"),
        (["--listen", "127.0.0.1:0", "--health-listen", engine.address], "in use"),
        (["--listen", "127.0.0.1:0", "--tls-ca", absent, "--tls-cert", absent, "--tls-key", absent], "cannot read"),
    ]:
        assert advice in refused("INVALID_ARGUMENT", command[0], *flags, *command[1:])


def test_a_taken_port_gets_no_line_from_grpc(engine):
    argv = [sys.executable, "-m", "omnictl", "gateway", "--to", "unix:/absent", "--listen", engine.address]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=DEADLINE)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "choose another port" in line


def test_launch_with_one_port_for_omnictl_and_the_engine(refused):
    port = free_port()
    words = "launch", "--listen", f"127.0.0.1:{port}", "--", "vllm", "serve", "model", f"--port={port}"
    assert "a port of its own" in refused("INVALID_ARGUMENT", *words)


@pytest.mark.parametrize("flags", [["--headless"], ["--node-rank", "1"]])
def test_a_node_without_a_front_end_needs_no_port_but_needs_the_engine(engine, refused, flags):
    words = "launch", "--listen", engine.address, "--", "/absent/vllm", "serve", "model", *flags
    assert f"installed beside omnictl, in {sys.prefix}" in refused("INVALID_ARGUMENT", *words)


@pytest.mark.parametrize("command", ["sglang serve", "python -m sglang.launch_server", "sgl-omni serve"])
def test_launch_without_sglang(command):
    argv = [sys.executable, "-m", "omnictl", "launch", "--listen", "127.0.0.1:0", "--", *command.split()]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    done = subprocess.run(argv, env=os.environ | {"PATH": path}, capture_output=True, text=True, timeout=DEADLINE)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "install" in line


def test_an_adapter_config_written_by_hand(engine, run, refused, tmp_path):
    folder, config = save_adapter(tmp_path / "adapter", config=False), tmp_path / "config.json"
    assert "adapter_config.json" in refused("BAD_ADAPTER", "lora", "add", "policy", folder)
    config.write_text('{"peft_type": "lora", "r": 1, "lora_alpha": 2,}')
    assert "not valid JSON" in refused("INVALID_ARGUMENT", "lora", "add", "policy", folder, "--config", config)
    config.write_text('{"peft_type": "lora", "r": 1, "lora_alpha": 2}', encoding="utf-16")
    run("lora", "add", "policy", folder, "--config", config)
    assert engine.answer("policy") == output(0, adapted=True)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"listen": 7700}, "127.0.0.1:7700"),
        ({"listen": "127.0.0.1:0,127.0.0.1:0"}, "several addresses"),
        ({"port": 7700}, "listen"),
        ({"methods": "answer"}, "a list of names"),
        ({"methods": [print]}, "a list of names"),
        ({"roots": Path("checkpoints")}, "a list of folders"),
        ({"insecure": "false"}, "True or False"),
    ],
)
def test_a_wrong_setting(start, settings, advice):
    with pytest.raises(omnictl.Error, match=advice) as refusal:
        start(**settings)
    assert refusal.value.reason == "INVALID_ARGUMENT"


def test_rollback_when_nothing_was_kept(engine, refused):
    assert "keep" in refused("WRONG_STATE", "rollback")


def test_a_token_is_needed_and_never_comes_from_the_command_line(start, run, refused, tmp_path, monkeypatch):
    status = "status", "--to", start(token="sesame").address
    assert "OMNICTL_TOKEN" in refused("UNAUTHENTICATED", *status)
    assert "--token-file" in refused("INVALID_ARGUMENT", *status, "--token", "sesame")
    (tmp_path / "token").write_text("sesame\n")
    run(*status, "--token-file", tmp_path / "token")
    monkeypatch.setenv("OMNICTL_TOKEN", "sesame")
    run(*status)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["push"], "omnictl push --help"),
        (["stats"], "status"),
        (["--to", "127.0.0.1:1", "status"], "after the command"),
        (["status", "127.0.0.1:1"], "--to 127.0.0.1:1"),
        (["launch", "--", "vllm", "serve", "model", "--listen", "127.0.0.1:0"], "before the `--`"),
        (["status", "--to", ","], "at least one address"),
        (["lora"], "omnictl lora --help"),
        (["status", "--timeout", "0"], "positive"),
        (["push", "x", "--max-staging-bytes", "lots"], "512MiB"),
        (["call", "x", "-k", "y"], "KEY=VALUE"),
        (["launch"], "vllm serve MODEL"),
        (["launch", "--listen", "127.0.0.1:0", "--", "python", "train.py"], "omnictl.attach"),
    ],
)
def test_a_wrong_command_line(refused, words, advice):
    assert advice in refused("INVALID_ARGUMENT", *words)
