"""Without credentials, no call but health: on the gateway, on the replica and on each worker."""

import contextlib
import dataclasses
import logging

import grpc
import pytest
import torch
import trustme
from google.protobuf import empty_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

import omnictl
from omnictl.cli import main
from omnictl.credentials import read_tls
from omnictl.gateway.server import Gateway
from omnictl.internal.v1.worker_pb2 import DropRequest
from omnictl.rpc import channel as channels
from omnictl.rpc.channel import Channel
from omnictl.rpc.server import Server
from omnictl.settings import Settings, to_env
from omnictl.v1.engine_service_pb2 import GetStatusRequest, PauseRequest
from tests.helpers.toy import Toy, random_like, raw

SPECS = {"w": ((8, 8), torch.float32, 0)}
TOKEN = "s3cret-of-the-fleet"
SECONDS = 60


@contextlib.contextmanager
def site(**credentials):
    """Yields the toy, a client of its gateway, and the addresses of all four servers."""
    with (
        Toy(SPECS, ranks=2, **credentials) as toy,
        Gateway([toy.address], Settings(listen="127.0.0.1:0", **credentials)) as gateway,
        omnictl.connect(gateway.address, **credentials) as fleet,
    ):
        workers = [worker.address for worker in fleet.status().replicas[0].message.workers]
        assert len(workers) == 2
        yield toy, fleet, [gateway.address, toy.address, *workers]


def reason_for(address, method, request, token=None, tls=None):
    with contextlib.closing(Channel(address, token, tls=tls)) as channel, pytest.raises(omnictl.Error) as refused:
        if channels._METHODS[method].server_streaming:
            next(iter(channel.stream(method, request, SECONDS)))
        channel.call(method, request, SECONDS)
    return refused.value.reason


def serving(address, tls=None):
    with contextlib.closing(Channel(address, tls=tls)) as channel:
        return channel.call("Check", HealthCheckRequest(), SECONDS).status == HealthCheckResponse.SERVING


def assert_updates(toy, fleet):
    """Over gloo too, where the trainer itself calls the workers' ports."""
    for seed, transport in enumerate(["shm", "gloo"]):
        weights = random_like(SPECS, seed)
        assert fleet.update_weights(weights, transport=transport).transport == transport
        assert b"".join(model.held() for model in toy.models) == raw(weights["w"])


def test_without_the_token_every_call_but_health_is_refused(caplog):
    caplog.set_level(logging.DEBUG)
    methods = [name for name, method in channels._METHODS.items() if method.containing_service.name != "Health"]
    assert {"UpdateWeights", "CollectiveRpc", "Stage", "Join", "OpenLink", "Align"} <= set(methods)
    with site(token=TOKEN) as (toy, fleet, addresses):
        for address in addresses:
            assert serving(address)
            assert {reason_for(address, method, empty_pb2.Empty()) for method in methods} == {"UNAUTHENTICATED"}
            for wrong in (TOKEN[:-1], TOKEN + "x", TOKEN.upper()):
                assert reason_for(address, "GetStatus", GetStatusRequest(), wrong) == "UNAUTHENTICATED"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                reflect = channel.stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
                assert reflect(iter([b""]), timeout=SECONDS).code() == grpc.StatusCode.UNAUTHENTICATED
        assert_updates(toy, fleet)
        assert TOKEN not in caplog.text + repr(fleet.status()) + repr(Settings(token=TOKEN))


def test_with_mutual_tls_only_the_cas_certificates_get_in(issue):
    stranger = issue(signer=trustme.CA())
    with site(tls=issue()) as (toy, fleet, addresses):
        for address in addresses:
            assert serving(address, issue())
            for tls in (None, stranger):
                assert reason_for(address, "GetStatus", GetStatusRequest(), tls=tls) == "UNREACHABLE"
            anonymous = grpc.ssl_channel_credentials(read_tls(stranger)[0])
            options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "omnictl")]
            with grpc.secure_channel(address, anonymous, options) as channel:
                call = channel.unary_unary("/omnictl.v1.EngineService/GetStatus").future(b"", timeout=SECONDS)
                assert call.code() == grpc.StatusCode.UNAVAILABLE
        assert_updates(toy, fleet)


def test_a_client_checks_the_servers_certificate_and_name(issue):
    ours, renamed = issue(), dataclasses.replace(issue(name="fleet.example"), name="fleet.example")
    with Toy(SPECS, tls=renamed) as toy:
        assert reason_for(toy.address, "GetStatus", GetStatusRequest(), tls=ours) == "UNREACHABLE"
        assert serving(toy.address, dataclasses.replace(ours, name="fleet.example"))
    impostor = Server("127.0.0.1:0", None, False, issue(signer=trustme.CA()))
    impostor.start(object(), [], lambda _: True)
    assert reason_for(impostor.address, "Check", HealthCheckRequest(), tls=ours) == "UNREACHABLE"
    impostor.stop(0)


def test_with_both_a_caller_needs_both_and_probes_have_a_port_of_their_own(issue, tmp_path_factory):
    tls, probes = issue(), f"unix:{tmp_path_factory.mktemp('s')}/health"
    with Toy(SPECS, tls=tls, token=TOKEN, health_listen=probes) as toy:
        assert reason_for(toy.address, "GetStatus", GetStatusRequest(), tls=tls) == "UNAUTHENTICATED"
        assert reason_for(toy.address, "GetStatus", GetStatusRequest(), TOKEN) == "UNREACHABLE"
        assert serving(probes)
        assert reason_for(probes, "GetStatus", GetStatusRequest(), TOKEN) == "UNIMPLEMENTED"


def test_the_token_does_not_let_a_caller_go_round_the_replica():
    with site(token=TOKEN) as (_, _, addresses):
        assert reason_for(addresses[-1], "Pause", PauseRequest(), TOKEN) == "USE_REPLICA"
        assert reason_for(addresses[-1], "Drop", DropRequest(key=99), TOKEN) == "USE_REPLICA"


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
def test_an_open_address_is_refused_without_credentials(listen):
    with pytest.raises(omnictl.Error, match="token or mutual TLS"):
        omnictl.serve(torch.nn.Linear(1, 1), listen=listen)


def test_flags_and_variables_carry_the_credentials(issue, monkeypatch, capsys):
    tls = issue()
    flags = [f"--tls-{part}={getattr(tls, part)}" for part in ("ca", "cert", "key")]
    with Toy(SPECS, tls=tls) as toy:
        assert main(["status", "--to", toy.address]) == 1
        assert "TLS" in capsys.readouterr().err
        assert not main(["status", "--to", toy.address, *flags])
        for part in ("ca", "cert", "key"):
            monkeypatch.setenv(f"OMNICTL_TLS_{part.upper()}", getattr(tls, part))
        with omnictl.connect(toy.address) as fleet:
            assert fleet.status().replicas[0].ready
        assert Settings().tls == tls


def test_a_launched_engine_gets_the_token_in_one_variable_and_the_key_by_its_path(issue, monkeypatch):
    settings = Settings(token=TOKEN, tls=issue())
    variables = to_env(settings)
    assert [name for name, value in variables.items() if TOKEN in value or "PRIVATE" in value] == ["OMNICTL_TOKEN"]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert Settings.from_env() == settings


@pytest.mark.parametrize("token", [f"{TOKEN}\n", f"{TOKEN}é", f"a {TOKEN}", TOKEN.encode(), TOKEN * 1000])
def test_a_malformed_token_is_refused_and_not_quoted(token):
    for use in (lambda: omnictl.connect("127.0.0.1:1", token=token), lambda: Settings(token=token)):
        with pytest.raises(omnictl.Error, match="ASCII") as refused:
            use()
        assert TOKEN not in refused.value.message


def test_bad_tls_files_are_named_and_not_quoted(issue, monkeypatch):
    tls, other = issue(), issue()
    for change, words in [
        ({"key": other.key}, "its unencrypted key"),
        ({"ca": tls.key}, "no PEM certificate"),
        ({"cert": f"{tls.cert}.gone"}, "cannot read"),
        ({"key": read_tls(tls)[2].decode()}, "path of a PEM file"),
    ]:
        with pytest.raises(omnictl.Error, match=words) as refused:
            omnictl.connect("127.0.0.1:1", tls=dataclasses.replace(tls, **change))
        assert "PRIVATE" not in refused.value.message
    with pytest.raises(omnictl.Error, match=r"omnictl\.Tls"):
        omnictl.connect("127.0.0.1:1", tls=True)
    monkeypatch.setenv("OMNICTL_TLS_CA", tls.ca)
    with pytest.raises(omnictl.Error, match="OMNICTL_TLS_CERT"):
        Settings()
