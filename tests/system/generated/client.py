"""A client that has the standard library, gRPC and stubs generated from the protos, and nothing else of omnictl.

python client.py ADDRESS upload|file|cuda FOLDER [ADAPTER]

It reads the folder's safetensors file into its own memory, offers the tensors from there, and prints the versions.
"""

import contextlib
import ctypes
import json
import sys
import tempfile
from pathlib import Path

import grpc

from omnictl.v1 import offer_pb2, types_pb2, weight_service_pb2, weight_service_pb2_grpc

DTYPES = {"F32": types_pb2.DTYPE_FLOAT32, "BF16": types_pb2.DTYPE_BFLOAT16}
CHUNK = 1 << 20


def read(folder):
    """The tensors' bytes, and their description. Each matrix is offered as two shards of rows."""
    content = next(folder.glob("*.safetensors")).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    tensors = []
    for name, entry in json.loads(content[8:start]).items():
        if name == "__metadata__":
            continue
        shape, (first, end) = entry["shape"], entry["data_offsets"]
        shards = [offer_pb2.Shard(offset=first)]
        if len(shape) == 2:
            rows, columns = shape
            half = rows // 2
            shards = [
                offer_pb2.Shard(offset=first, origin=[0, 0], extent=[half, columns]),
                offer_pb2.Shard(
                    offset=first + (end - first) // rows * half, origin=[half, 0], extent=[rows - half, columns]
                ),
            ]
        spec = types_pb2.TensorSpec(name=name, dtype=DTYPES[entry["dtype"]], shape=shape)
        tensors.append(offer_pb2.OfferedTensor(spec=spec, shards=shards))
    return content[start:], tensors


@contextlib.contextmanager
def upload(stub, data):
    chunks = (
        offer_pb2.UploadTensorsRequest(size=len(data), data=data[start : start + CHUNK])
        for start in range(0, len(data), CHUNK)
    )
    yield offer_pb2.Buffer(upload_id=stub.UploadTensors(chunks, timeout=300).upload_id)


@contextlib.contextmanager
def file(_stub, data):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        shared.write(data)
        shared.flush()
        yield offer_pb2.Buffer(path=shared.name)


@contextlib.contextmanager
def cuda(_stub, data):
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} gave {status}")

    context, pointer, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(len(data))
    handle = ctypes.create_string_buffer(64)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(pointer), size)
    call("cuMemcpyHtoD_v2", pointer, data, size)
    call("cuCtxSynchronize")
    call("cuIpcGetMemHandle", handle, pointer)
    yield offer_pb2.Buffer(cuda=offer_pb2.CudaMemory(ipc_handle=handle.raw, size=len(data)))
    call("cuMemFree_v2", pointer)


def main(address, way, folder, adapter=""):
    stub = weight_service_pb2_grpc.WeightServiceStub(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
    data, tensors = read(Path(folder))
    with {"upload": upload, "file": file, "cuda": cuda}[way](stub, data) as buffer:
        update = weight_service_pb2.Update(offer=offer_pb2.Offer(buffers=[buffer], tensors=tensors))
        if adapter:
            update.lora.name, update.lora.peft_config = adapter, Path(folder, "adapter_config.json").read_text()
        reply = stub.UpdateWeights(weight_service_pb2.UpdateWeightsRequest(update=update), timeout=300)
    print(json.dumps([status.version for status in reply.replicas]))


if __name__ == "__main__":
    main(*sys.argv[1:])
