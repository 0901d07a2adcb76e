"""A new user's mistakes each get one line that says what to do."""

import http.server
import signal
import socket
import threading

import pytest

from tests import models
from tests.cli.policy import output, save_adapter, save_checkpoint


def test_an_address_where_nothing_listens(refused, run):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        line = refused("UNREACHABLE", "status", "--to", address)
        assert address in line and "omnictl launch" in line
        assert run("pause", "--to", address, "--json", status=1).json["error"]["reason"] == "UNREACHABLE"


def test_the_engines_http_port(refused):
    class Quiet(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert "HTTP port" in refused("UNREACHABLE", "status", "--to", f"127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


@pytest.mark.parametrize("address", ["http://127.0.0.1:8000", "localhost", "7700"])
def test_what_is_not_an_address(refused, address):
    assert "HOST:PORT" in refused("INVALID_ARGUMENT", "status", "--to", address)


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


def test_serving_a_folder_that_is_not_there(refused, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # SIGTERM must still end pytest.
    assert "hub id" in refused("BAD_CHECKPOINT", "serve", tmp_path / "absent")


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
        (["lora"], "omnictl lora --help"),
        (["status", "--timeout", "0"], "positive"),
        (["push", "x", "--max-staging-bytes", "lots"], "512MiB"),
        (["call", "x", "-k", "y"], "KEY=VALUE"),
        (["launch"], "vllm serve MODEL"),
        (["launch", "--", "python", "train.py"], "omnictl.attach"),
    ],
)
def test_a_wrong_command_line(refused, words, advice):
    assert advice in refused("INVALID_ARGUMENT", *words)
