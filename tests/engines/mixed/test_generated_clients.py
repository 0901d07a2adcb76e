"""Clients that are generated from the protos put weights and an adapter from their memory into all three engines."""

import subprocess

import pytest

import omnictl
from omnictl.gateway.server import Gateway
from omnictl.settings import Settings
from tests import models
from tests.conformance.process import DEADLINE
from tests.system.generated.clients import go_client, python_client
from tests.system.generated.offers import MISTAKES, Client, assert_refuses

KIND = "llama"


@pytest.fixture
def gateway(engines):
    with Gateway([engine.address for engine in engines], Settings(listen="127.0.0.1:0")) as gateway:
        yield gateway
        with omnictl.connect(gateway.address, timeout=DEADLINE) as fleet:
            if "generated" in fleet.status().replicas[0].loras:
                fleet.remove_lora("generated")


def test_python_without_omnictl_uploads_and_lends_a_file(engines, gateway, tmp_path):
    send = python_client(tmp_path)
    for way, weights, adapter in [("upload", "b", "x"), ("file", "a", "y")]:
        versions = send(gateway.address, way, models.checkpoint(KIND, weights))
        send(gateway.address, way, models.adapter_folder(KIND, adapter), "generated")
        assert [engine.label(engine.check(weights, adapter, "generated")) for engine in engines] == versions


def test_go_uploads(engines, gateway, tmp_path):
    program = [go_client(tmp_path), "-to", gateway.address]
    subprocess.run([*program, "push", models.checkpoint(KIND, "b") / "model.safetensors"], check=True, timeout=DEADLINE)
    subprocess.run([*program, "push-lora", "generated", models.adapter_folder(KIND, "x")], check=True, timeout=DEADLINE)
    for engine in engines:
        engine.check("b", "x", "generated")


def test_each_engine_refuses_malformed_offers_and_goes_on_serving(engines):
    with omnictl.connect(*(engine.address for engine in engines), timeout=DEADLINE) as fleet:
        fleet.update_weights(models.tensors(KIND, "a"))
    for engine in engines:
        with Client(engine.address) as client:
            for mistake in MISTAKES:
                assert_refuses(client, models.tensors(KIND, "b"), mistake)
        engine.check("a")
