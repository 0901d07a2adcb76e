"""grpcurl needs nothing but a server's address."""

import json
import shutil
import subprocess
import tempfile

import pytest

from tests.conformance.process import DEADLINE
from tests.system.cli.policy import output, save_checkpoint

pytestmark = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed; conda-forge has it")


def grpcurl(address, *words, request=None, flags=(), ok=True):
    data = [] if request is None else ["-d", json.dumps(request)]
    argv = ["grpcurl", "-plaintext", *flags, *data, address, *words]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=DEADLINE)
    assert (done.returncode == 0) == ok, done.stderr
    return done.stdout if ok else done.stderr


def reload(engine, path, ok=True):
    return grpcurl(
        engine.address, "omnictl.v1.WeightService/UpdateWeights", request={"update": {"path": str(path)}}, ok=ok
    )


def test_it_lists_the_services(engine):
    public = {f"omnictl.v1.{name}Service" for name in ("Engine", "Lora", "Weight")}
    assert public | {"grpc.health.v1.Health"} <= set(grpcurl(engine.address, "list").split())


def test_it_describes_with_the_protos_comments(engine):
    assert "cuIpcGetMemHandle" in grpcurl(engine.address, "describe", "omnictl.v1.CudaMemory")
    assert "at most 8 GiB of uploads" in grpcurl(engine.address, "describe", "omnictl.v1.WeightService")


def test_it_reloads_a_checkpoint_and_reads_the_status(engine, tmp_path):
    [done] = json.loads(reload(engine, save_checkpoint(tmp_path / "new", 1)))["replicas"]
    assert done["state"] == "UPDATE_STATE_COMMITTED"
    assert engine.answer() == output(1)
    [status] = json.loads(grpcurl(engine.address, "omnictl.v1.EngineService/GetStatus"))["replicas"]
    assert (status["engine"], status["ready"], status["header"]["version"]) == ("embedded", True, "1")


def test_it_shows_the_reason_of_a_refusal(engine, tmp_path):
    assert '"SHAPE_MISMATCH"' in reload(engine, save_checkpoint(tmp_path / "wide", 1, width=5), ok=False)
    assert engine.answer() == output(0)


def test_it_reaches_a_worker_at_the_address_in_the_status(engine):
    [status] = json.loads(grpcurl(engine.address, "omnictl.v1.EngineService/GetStatus"))["replicas"]
    assert json.loads(grpcurl(status["workers"][0]["address"], "grpc.health.v1.Health/Check"))["status"] == "SERVING"


def test_it_reaches_a_unix_socket_with_a_token(start, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        start(listen=f"unix:{folder}/socket", token="sesame")
        call = f"unix://{folder}/socket", "omnictl.v1.EngineService/GetStatus"
        assert "Unauthenticated" in grpcurl(*call, ok=False)
        monkeypatch.setenv("OMNICTL_TOKEN", "sesame")
        assert "embedded" in grpcurl(*call, flags=["-expand-headers", "-H", "authorization: Bearer ${OMNICTL_TOKEN}"])
