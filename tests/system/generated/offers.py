"""Offers as a generated client makes them, and the mistakes that it can make."""

import contextlib

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from omnictl.tensors.dtypes import to_wire
from omnictl.v1.offer_pb2 import Buffer, CudaMemory, Offer, Shard, UploadTensorsRequest
from omnictl.v1.types_pb2 import DTYPE_INT32, TensorSpec
from omnictl.v1.weight_service_pb2 import Update, UpdateWeightsRequest
from omnictl.v1.weight_service_pb2_grpc import WeightServiceStub
from tests.conformance.process import DEADLINE
from tests.conformance.subject import channel
from tests.helpers.toy import raw


class Client(contextlib.ExitStack):
    def __init__(self, address):
        super().__init__()
        self.stub = WeightServiceStub(self.enter_context(channel(address)))

    def upload(self, data):
        chunks = [UploadTensorsRequest(size=len(data), data=data[:3]), UploadTensorsRequest(data=data[3:])]
        return Buffer(upload_id=self.stub.UploadTensors(iter(chunks), timeout=DEADLINE).upload_id)

    def offer(self, tensors, file=None):
        """The bytes are uploaded, or written to `file`."""
        offer, data = Offer(), b""
        for name, tensor in tensors.items():
            spec = TensorSpec(name=name, dtype=to_wire(tensor.dtype), shape=tensor.shape)
            offer.tensors.add(spec=spec, shards=[Shard(offset=len(data))])
            data += raw(tensor) + bytes(-tensor.nbytes % 8)
        if file:
            file.write_bytes(data)
        offer.buffers.append(Buffer(path=str(file)) if file else self.upload(data))
        return offer

    def send(self, offer, min_replicas=0, **fields):
        request = UpdateWeightsRequest(update=Update(offer=offer, **fields), min_replicas=min_replicas)
        return self.stub.UpdateWeights(request, timeout=DEADLINE).replicas


@contextlib.contextmanager
def refused(reason, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    status = status_pb2.Status.FromString(dict(caught.value.trailing_metadata())["grpc-status-details-bin"])
    assert status.details[0].Unpack(info := error_details_pb2.ErrorInfo())
    assert info.reason == reason and words in status.message, status.message


def _rows(tensor, *spans):
    shape, offset = tensor.spec.shape, tensor.shards.pop().offset
    for first, count in spans:
        tensor.shards.add(offset=offset, origin=[first] + [0] * (len(shape) - 1), extent=[count, *shape[1:]])


def _buffer(offer, buffer):
    offer.buffers[0].CopyFrom(buffer)


#: Each takes an offer of float tensors and its first tensor, which has at least three rows.
MISTAKES = {
    "no tensors": ("MISSING_TENSOR", lambda offer, _: offer.ClearField("tensors")),
    "a tensor left out": ("MISSING_TENSOR", lambda offer, _: offer.tensors.pop()),
    "a tensor twice": ("DUPLICATE_TENSOR", lambda offer, first: offer.tensors.append(first)),
    "an unknown name": ("UNKNOWN_TENSOR", lambda _, first: setattr(first.spec, "name", "nothing.weight")),
    "another shape": ("SHAPE_MISMATCH", lambda _, first: first.spec.shape.__setitem__(0, 1)),
    "no dtype": ("DTYPE_MISMATCH", lambda _, first: first.spec.ClearField("dtype")),
    "integers": ("DTYPE_MISMATCH", lambda _, first: setattr(first.spec, "dtype", DTYPE_INT32)),
    "a huge shape": ("LIMIT_EXCEEDED", lambda _, first: first.spec.shape.__setitem__(0, 2**63)),
    "a wrong digest": ("DIGEST_MISMATCH", lambda _, first: setattr(first, "digest", 1)),
    "no shard": ("INVALID_ARGUMENT", lambda _, first: first.ClearField("shards")),
    "a hole": ("INVALID_ARGUMENT", lambda _, first: _rows(first, (0, 1), (2, first.spec.shape[0] - 2))),
    "an overlap as large as a hole": (
        "INVALID_ARGUMENT",
        lambda _, first: _rows(first, (0, 1), (0, first.spec.shape[0] - 1)),
    ),
    "a shard outside": ("INVALID_ARGUMENT", lambda _, first: _rows(first, (2**64 - 1, first.spec.shape[0]))),
    "an origin alone": ("INVALID_ARGUMENT", lambda _, first: first.shards[0].origin.append(0)),
    "an odd offset": ("INVALID_ARGUMENT", lambda _, first: setattr(first.shards[0], "offset", 1)),
    "an offset past the end": ("INVALID_ARGUMENT", lambda _, first: setattr(first.shards[0], "offset", 2**64 - 8)),
    "no such buffer": ("INVALID_ARGUMENT", lambda _, first: setattr(first.shards[0], "buffer", 1)),
    "an empty buffer": ("INVALID_ARGUMENT", lambda offer, _: _buffer(offer, Buffer())),
    "no such upload": ("INVALID_ARGUMENT", lambda offer, _: _buffer(offer, Buffer(upload_id="never"))),
    "no such file": ("INVALID_ARGUMENT", lambda offer, _: _buffer(offer, Buffer(path="/dev/shm/omnictl-never"))),
    "no regular file": ("INVALID_ARGUMENT", lambda offer, _: _buffer(offer, Buffer(path="/dev/zero"))),
    "no CUDA handle": (
        "INVALID_ARGUMENT",
        lambda offer, _: _buffer(offer, Buffer(cuda=CudaMemory(ipc_handle=bytes(64), size=1 << 40))),
    ),
}


def assert_refuses(client, tensors, mistake):
    reason, make = MISTAKES[mistake]
    offer = client.offer(tensors)
    make(offer, offer.tensors[0])
    with refused(reason):
        client.send(offer)
