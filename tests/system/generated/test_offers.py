"""Tensors that a client sends with omnictl.v1 alone. tests/engines/mixed sends them to real engines."""

import json
import os
import threading

import grpc
import pytest
import torch

import omnictl
from omnictl import upload
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.offer_pb2 import Buffer, Offer, Shard, UploadTensorsRequest
from omnictl.v1.types_pb2 import DTYPE_FLOAT32, TensorSpec
from omnictl.worker import checked, offered
from tests.conformance.process import DEADLINE
from tests.helpers.toy import Toy, assert_holds, random_like, raw
from tests.system.gateway import site as sites
from tests.system.generated.offers import MISTAKES, Client, assert_refuses, refused

SPECS = {
    "rows": ((8, 6), torch.float32, 0),
    "columns": ((3, 4, 10), torch.float16, 2),
    "whole": ((5,), torch.bfloat16),
    "scalar": ((), torch.float32),
}
SENT = {name: (spec[0], torch.float32) for name, spec in SPECS.items()}


@pytest.fixture(scope="module")
def toy():
    with Toy(SPECS, ranks=2) as toy, Client(toy.address) as toy.client:
        yield toy


@pytest.fixture
def held(toy):
    """The weights that the toy has, and must still serve at the end."""
    tensors = random_like(SENT, 1)
    toy.client.send(toy.client.offer(tensors))
    yield tensors
    assert not toy.replica.not_ready
    assert_holds(toy.address, SPECS, tensors)


def uploads_of(toy):
    return [list(rank._server._uploads._uploads) for rank in toy.replica._machine.engine.ranks]


@pytest.mark.parametrize("way", ["upload", "file", "file that is read twice, in bands"])
def test_every_rank_gets_its_slices_in_its_own_dtype(toy, way, tmp_path, monkeypatch):
    if "twice" in way:
        monkeypatch.setattr(offered, "BUCKET_BYTES", 24)
        monkeypatch.setattr(checked, "available", lambda: 0)
    for seed in (2, 3):
        tensors = random_like(SENT, seed)
        [status] = toy.client.send(toy.client.offer(tensors, None if way == "upload" else tmp_path / "memory"))
        assert (status.state, status.tensors) == (pb.UPDATE_STATE_COMMITTED, 4)
        assert_holds(toy.address, SPECS, tensors)


def test_shards_may_cut_a_tensor_any_way_and_lie_in_buffers_of_any_kind(toy, held, tmp_path):
    held["rows"] = new = torch.randn(8, 6)
    (tmp_path / "memory").write_bytes(bytes(12) + raw(new[:, :1]))
    offer = Offer(buffers=[Buffer(path=str(tmp_path / "memory")), toy.client.upload(raw(new[:, 1:]))])
    shards = [Shard(offset=12, origin=[0, 0], extent=[8, 1]), Shard(buffer=1, origin=[0, 1], extent=[8, 5])]
    offer.tensors.add(spec=TensorSpec(name="rows", dtype=DTYPE_FLOAT32, shape=[8, 6]), shards=shards)
    toy.client.send(offer, partial=True)


def test_the_digest_is_the_one_that_the_proto_describes(toy, held):
    def key(number):
        z = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31 | 1

    held["rows"] = torch.randn(8, 6)
    offer = toy.client.offer(held)
    words = held["rows"].view(torch.uint32).tolist()
    terms = (word * key(2 * r) * key(2 * c + 1) for r, row in enumerate(words) for c, word in enumerate(row))
    offer.tensors[0].digest = sum(terms) % 2**64
    toy.client.send(offer)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_malformed_offer_is_refused(toy, held, mistake):
    assert_refuses(toy.client, random_like(SENT, 2), mistake)


@pytest.mark.parametrize(("name", "value"), [("rows", torch.nan), ("whole", torch.inf), ("columns", 1e6)])
def test_values_that_the_engine_cannot_hold_are_refused(toy, held, name, value):
    tensors = random_like(SENT, 2)
    tensors[name].view(-1)[-1] = value
    with refused("NOT_FINITE", name):
        toy.client.send(toy.client.offer(tensors))


def test_an_id_names_one_content_and_an_upload_serves_one_update(toy, held):
    offer = toy.client.offer(held)
    [first] = toy.client.send(offer, update_id="once")
    with refused("INVALID_ARGUMENT", "upload the tensors again"):
        toy.client.send(offer)
    assert toy.client.send(toy.client.offer(held), update_id="once")[0].version == first.version
    with refused("UPDATE_ID_REUSED"):
        toy.client.send(toy.client.offer(random_like(SENT, 2)), update_id="once")


@pytest.mark.parametrize("change", ["truncated", "overwritten"])
@pytest.mark.parametrize("staged", [True, False])
def test_a_file_that_changes_after_its_check_never_reaches_the_model(toy, held, change, staged, tmp_path, monkeypatch):
    if not staged:
        monkeypatch.setattr(checked, "available", lambda: 0)
    tensors, file, stub = random_like(SENT, 2), tmp_path / "memory", toy.client.stub
    [status] = stub.PrepareUpdate(
        pb.PrepareUpdateRequest(update=pb.Update(offer=toy.client.offer(tensors, file)))
    ).replicas
    file.write_bytes(b"" if change == "truncated" else b"\xff" * file.stat().st_size)
    os.utime(file, (0, 0))  # the clock may not have ticked since the first write
    commit = pb.CommitUpdateRequest(lease=pb.Lease(update_id=status.update_id))
    if staged:
        stub.CommitUpdate(commit)
        held |= tensors
    else:
        with refused("SOURCE_CHANGED"):
            stub.CommitUpdate(commit)


def test_a_file_must_lie_under_a_root(tmp_path):
    (root := tmp_path / "root").mkdir()
    with Toy(SPECS, roots=[root]) as toy, Client(toy.address) as client:
        with refused("PATH_NOT_ALLOWED"):
            client.send(client.offer(random_like(SENT, 1), tmp_path / "outside"))
        client.send(client.offer(random_like(SENT, 1), root / "inside"))


@pytest.mark.parametrize(
    ("reason", "chunks"),
    [
        ("INVALID_ARGUMENT", []),
        ("INVALID_ARGUMENT", [(0, 8)]),
        ("INVALID_ARGUMENT", [(16, 8)]),
        ("INVALID_ARGUMENT", [(16, 8), (0, 9)]),
        ("INVALID_ARGUMENT", [(16, 8), (17, 8)]),
        ("LIMIT_EXCEEDED", [(upload.MOST_BYTES + 1, 8)]),
    ],
)
def test_a_malformed_upload_is_refused_and_dropped(toy, held, reason, chunks):
    before = uploads_of(toy)
    with refused(reason):
        toy.client.stub.UploadTensors(UploadTensorsRequest(size=size, data=bytes(count)) for size, count in chunks)
    assert uploads_of(toy) == before


def test_an_upload_that_breaks_off_or_is_never_used_is_dropped(monkeypatch):
    over = threading.Event()

    def stalling():
        yield UploadTensorsRequest(size=16, data=bytes(8))
        over.wait(DEADLINE)

    with Toy(SPECS) as toy, Client(toy.address) as client:
        call = client.stub.UploadTensors.future(stalling())
        sites.eventually(lambda: uploads_of(toy) != [[]])
        call.cancel()
        over.set()
        sites.eventually(lambda: uploads_of(toy) == [[]])
        monkeypatch.setattr(upload, "KEPT_SECONDS", 0.1)
        client.upload(bytes(8))
        sites.eventually(lambda: uploads_of(toy) == [[]])


def test_an_upload_needs_the_token():
    with Toy(SPECS, token="sesame") as toy, Client(toy.address) as client, pytest.raises(grpc.RpcError) as caught:
        client.upload(bytes(8))
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_gateway_passes_weights_and_an_adapter_on_to_every_replica(tmp_path):
    target = pb.LoraTarget(name="policy", peft_config=json.dumps(sites.LORA))
    with sites.Site() as site:
        replicas = [site.replica(), site.replica()]
        client = site.enter_context(Client((gateway := site.gateway(*replicas)).address))
        for seed, file in enumerate([None, tmp_path / "memory"], 1):
            saved = {f"base_model.model.{name}": tensor for name, tensor in sites.lora(seed).items()}
            client.send(client.offer(sites.weights(seed), file))
            client.send(client.offer(saved, file), lora=target)
            for replica in replicas:
                sites.assert_serves(replica, seed, sites.weights(seed), "policy", sites.lora(seed))
        with refused("BAD_ADAPTER", "NaN"):
            client.send(client.offer({name: tensor * torch.nan for name, tensor in saved.items()}), lora=target)
        with refused("BAD_ADAPTER", "config"):
            client.send(client.offer(saved), lora=pb.LoraTarget(name="policy"))

        replicas[1].close()
        client.send(client.offer(sites.weights(3)), min_replicas=1)
        sites.assert_serves(replicas[0], 3, sites.weights(3), "policy", sites.lora(2))
        with omnictl.connect(gateway.address) as fleet:
            assert [past.outcome for past in fleet.history()].count("applied") == 5
