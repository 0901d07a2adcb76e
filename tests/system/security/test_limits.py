"""Past a limit a call is refused at once, and what is private stays so."""

import contextlib
import os
import socket
import stat

import pytest
import torch
from grpc_health.v1.health_pb2 import HealthCheckRequest

import omnictl
from omnictl import manifest
from omnictl.rpc import server
from omnictl.rpc.channel import Channel
from omnictl.transport import shm, wire
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.engine_service_pb2 import GetStatusRequest, ResumeRequest, WatchStatusRequest
from omnictl.v1.types_pb2 import DTYPE_FLOAT32, TensorSpec
from tests.helpers.toy import Toy, assert_holds, random_like

SPECS = {"w": ((8, 8), torch.float32)}
SECONDS = 60


@contextlib.contextmanager
def replica():
    with Toy(SPECS) as toy, contextlib.closing(Channel(toy.address)) as channel:
        yield channel


def assert_over_limit(call, *args):
    with pytest.raises(omnictl.Error) as refused:
        call(*args)
    assert refused.value.reason == "LIMIT_EXCEEDED", refused.value


def test_manifests_and_ids_have_limits(monkeypatch):
    monkeypatch.setattr(manifest, "MAX_TENSORS", 100)
    with replica() as channel:
        for tensors in [
            [TensorSpec(name=f"t{index}", dtype=DTYPE_FLOAT32) for index in range(101)],
            [TensorSpec(name="w" * 1025, dtype=DTYPE_FLOAT32)],
            [TensorSpec(name="w", dtype=DTYPE_FLOAT32, shape=[1] * 9)],
            [TensorSpec(name="w", dtype=DTYPE_FLOAT32, shape=[1 << 32, 1 << 32])],
        ]:
            assert_over_limit(channel.call, "PlanUpdate", pb.PlanUpdateRequest(tensors=tensors), SECONDS)
        for request in [
            pb.PrepareUpdateRequest(update=pb.Update(update_id="u" * 257, path="p")),
            pb.PrepareUpdateRequest(update=pb.Update(path="p"), lease_id="l" * 257),
        ]:
            assert_over_limit(channel.call, "PrepareUpdate", request, SECONDS)
        abort = pb.AbortUpdateRequest(lease=pb.Lease(lease_id="l" * 257))
        assert_over_limit(channel.call, "AbortUpdate", abort, SECONDS)


def test_a_message_has_a_limit():
    with replica() as channel:
        assert_over_limit(channel.call, "GetUpdate", pb.GetUpdateRequest(update_id="u" * (256 << 20)), SECONDS)
        assert channel.call("GetStatus", GetStatusRequest(), SECONDS).replicas[0].ready


def opened(channel, method, request):
    replies = iter(channel.stream(method, request, SECONDS))
    next(replies)
    return replies


def test_watchers_crowd_out_only_watchers(monkeypatch):
    monkeypatch.setattr(server, "CONCURRENT_CALLS", 4)
    with replica() as channel:
        streams = [opened(channel, "WatchStatus", WatchStatusRequest()) for _ in range(4)]
        assert_over_limit(opened, channel, "WatchStatus", WatchStatusRequest())
        channel.call("Resume", ResumeRequest(), SECONDS)
        with omnictl.connect(channel.address) as fleet:
            assert fleet.update_weights(random_like(SPECS, 1)).version == 1
        assert channel.call("GetStatus", GetStatusRequest(), SECONDS).replicas[0].ready
        assert channel.call("Check", HealthCheckRequest(), SECONDS).status == 1
        del streams


def test_health_watches_which_need_no_token_cannot_crowd_out_an_update(monkeypatch):
    monkeypatch.setattr(server, "CONCURRENT_CALLS", 4)
    with replica() as channel, omnictl.connect(channel.address) as fleet:
        streams = [opened(channel, "Watch", HealthCheckRequest()) for _ in range(server.HEALTH_WATCHES)]
        assert_over_limit(opened, channel, "Watch", HealthCheckRequest())
        fleet.update_weights(weights := random_like(SPECS, 1))
        assert_holds(channel.address, SPECS, weights)
        del streams


def test_a_unix_socket_and_shared_memory_are_their_users_alone(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "socket"
    with Toy(SPECS, listen=f"unix:{path}"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    arena = shm.SharedBuffer(4096)
    status = os.fstat(arena.descriptor)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert not os.get_inheritable(arena.descriptor)


def test_a_link_joins_only_processes_of_one_user(monkeypatch):
    with replica() as channel:
        link = channel.call("GetStatus", GetStatusRequest(), SECONDS).replicas[0].workers[0].link
        wire.connect(link).close()
        another = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: another)
        with pytest.raises(PermissionError):
            wire.connect(link)
        with socket.socket(socket.AF_UNIX) as rude:
            rude.settimeout(SECONDS)
            rude.connect(f"\0{link}")
            assert rude.recv(1) == b""
