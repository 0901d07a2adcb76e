"""Seeded property tests: whatever a manifest or a descriptor says, the answer is a reason and the engine serves on."""

import contextlib
import os
import uuid

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import omnictl
from omnictl.internal.v1 import link_pb2 as link
from omnictl.rpc.channel import Channel
from omnictl.tensors.inspect import digests_of
from omnictl.transport import memfd, shm, wire
from omnictl.v1 import weight_service_pb2 as pb
from omnictl.v1.engine_service_pb2 import GetStatusRequest
from omnictl.v1.types_pb2 import DTYPE_FLOAT32, TensorSpec

SECONDS = 60
ARENA = 4096
MANIFEST = [
    TensorSpec(name="weight", dtype=DTYPE_FLOAT32, shape=[4, 6]),
    TensorSpec(name="bias", dtype=DTYPE_FLOAT32, shape=[4]),
]
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)

edges = [0, 1, 2, 3, 4, 6, 7, ARENA - 4, ARENA, 2**31, 2**32 - 1, 2**32, 2**48, 2**62, 2**63, 2**64 - 4, 2**64 - 1]
numbers = st.sampled_from(edges)
small = st.sampled_from([edge for edge in edges if edge < 2**32])
shapes = st.sampled_from([[4, 6], [4], [6, 4], [], [0, 6]]) | st.lists(numbers, max_size=3)
dtypes = st.integers(-1, 21)
names = st.sampled_from(["weight", "bias", "", "weight.", "../weight", "\0"]) | st.text(max_size=8)
specs = st.sampled_from(MANIFEST) | st.builds(TensorSpec, name=names, dtype=dtypes, shape=shapes)
changes = st.one_of(
    *(
        st.tuples(st.just(field), values)
        for field, values in {
            "tensor": small,
            "buffer": small,
            "dtype": dtypes,
            "offset": numbers,
            "origin": st.lists(numbers, min_size=1, max_size=2),
            "extent": shapes,
            "strides": st.lists(numbers, min_size=1, max_size=2),
        }.items()
    )
)


class Engine:
    def __init__(self, stack):
        self.model = torch.nn.Linear(6, 4)
        self.server = stack.enter_context(omnictl.serve(self.model, listen="127.0.0.1:0"))
        self.fleet = stack.enter_context(omnictl.connect(self.server.address))
        self.channel = stack.enter_context(contextlib.closing(Channel(self.server.address)))
        self.status = self.channel.call("GetStatus", GetStatusRequest(), SECONDS).replicas[0]
        self.arena = shm.SharedBuffer(ARENA)
        self.arena.tensor.view(torch.float32).fill_(2.0)
        self.restore()

    def restore(self):
        self.fleet.update_weights({"weight": torch.ones(4, 6), "bias": torch.ones(4)})

    def serves(self):
        """The one value that all its weights have."""
        with self.server.step():
            return torch.cat([parameter.flatten() for parameter in self.model.parameters()]).unique().item()

    def refusal(self, method, request):
        try:
            self.channel.call(method, request, SECONDS)
        except omnictl.Error as error:
            assert error.reason not in ("INTERNAL", "ENGINE_FAILED", "TIMEOUT", "UNREACHABLE"), error
            return error

    def deliver(self, shards, size=ARENA, descriptor="arena", seal=None):
        """Plays the sender of an update that makes every weight 2. Returns the refusal, if any."""
        [plan] = self.channel.call("PlanUpdate", pb.PlanUpdateRequest(tensors=MANIFEST), SECONDS).replicas
        transfer = pb.Transfer(
            transfer_id=uuid.uuid4().hex,
            manifest_fingerprint=plan.manifest_fingerprint,
            incarnations=[plan.header.incarnation],
        )
        digests = np.asarray(digests_of([torch.full(tuple(spec.shape), 2.0) for spec in MANIFEST]), "<u8").tobytes()
        frames = [
            link.Frame(buffer=link.Buffer(id=1, size=size, shared={})),
            link.Frame(bucket=link.Bucket(offer=link.Offer(shards=shards), last=True)),
            link.Frame(seal=link.Seal(digests=digests if seal is None else seal)),
        ]
        with wire.connect(self.status.workers[0].link) as connection:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it hangs up at the first bad frame
                for frame in frames:
                    frame.transfer_id = transfer.transfer_id
                    lent = self.arena.descriptor if descriptor == "arena" else descriptor
                    wire.send(connection, frame, lent if frame.HasField("buffer") else None)
            return self.refusal("UpdateWeights", pb.UpdateWeightsRequest(update=pb.Update(transfer=transfer)))

    def check_after(self, refusal):
        """Applied whole, refused untouched, or, where only the digests could tell, not ready until it is sent again."""
        if refusal and refusal.reason == "DIGEST_MISMATCH":
            assert not self.fleet.status().replicas[0].ready
        else:
            assert self.serves() == (1.0 if refusal else 2.0), refusal
        if not refusal or refusal.reason == "DIGEST_MISMATCH":
            self.restore()


@pytest.fixture(scope="module")
def engine():
    with contextlib.ExitStack() as stack:
        yield Engine(stack)


def good_pieces():
    return [{"tensor": index, "dtype": DTYPE_FLOAT32, "buffer": 1, "offset": 256 * index} for index in range(2)]


def test_the_sender_of_these_tests_is_right_when_it_is_left_alone(engine):
    assert engine.deliver(good_pieces()) is None
    engine.check_after(None)


@seeded
@given(st.lists(specs, max_size=3), st.booleans(), st.sampled_from(["", "", "", "weight", "."]))
def test_a_manifest_is_taken_only_if_it_is_the_models(engine, tensors, partial, component):
    request = pb.PlanUpdateRequest(tensors=tensors, partial=partial, component=component)
    if engine.refusal("PlanUpdate", request) is None:
        sent, known = ({spec.name: list(spec.shape) for spec in specs} for specs in (tensors, MANIFEST))
        assert len(sent) == len(tensors) and all(known[name] == shape for name, shape in sent.items())
        assert partial or sent == known
    assert engine.serves() == 1.0


@seeded
@given(st.lists(st.tuples(st.integers(0, 1), changes), min_size=1, max_size=3), st.sampled_from([0, 0, 0, 1, -1]))
def test_a_descriptor_never_reaches_outside_its_buffer_or_tensor(engine, edits, extra):
    shards = good_pieces()
    for index, (field, value) in edits:
        shards[index][field] = value
    engine.check_after(engine.deliver((shards * 2)[: 2 + extra]))


@pytest.mark.parametrize("size", [0, 1, 260, ARENA + 1, 2**63, 2**64 - 1])
def test_a_buffer_of_the_wrong_size_is_refused(engine, size):
    assert engine.deliver(good_pieces(), size=size).reason == "INVALID_ARGUMENT"
    assert engine.serves() == 1.0


def test_a_buffer_that_is_missing_is_no_file_or_could_shrink_is_refused(engine):
    unsealed, pipe = memfd.create("unsealed"), os.pipe()
    os.ftruncate(unsealed, ARENA)
    for descriptor in (None, pipe[0], unsealed):
        assert engine.deliver(good_pieces(), descriptor=descriptor).reason == "INVALID_ARGUMENT"
        assert engine.serves() == 1.0
    for descriptor in (unsealed, *pipe):
        os.close(descriptor)


@pytest.mark.parametrize("seal", [b"", b"odd", bytes(8), bytes(16), bytes(24)])
def test_wrong_digests_are_refused(engine, seal):
    refusal = engine.deliver(good_pieces(), seal=seal)
    assert refusal
    engine.check_after(refusal)


@seeded
@given(st.binary(max_size=40))
def test_noise_on_a_link_ends_only_that_link(engine, noise):
    with wire.connect(engine.status.workers[0].link) as connection:
        connection.sendall(len(noise).to_bytes(4, "little") + noise)
    assert engine.serves() == 1.0
    assert engine.fleet.status().replicas[0].message.workers[0].alive
