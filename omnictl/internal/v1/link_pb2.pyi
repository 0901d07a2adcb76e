from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Buffer(_message.Message):
    __slots__ = ("id", "size", "shared", "cuda")
    ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    id: int
    size: int
    shared: SharedMemory
    cuda: CudaMemory
    def __init__(self, id: _Optional[int] = ..., size: _Optional[int] = ..., shared: _Optional[_Union[SharedMemory, _Mapping]] = ..., cuda: _Optional[_Union[CudaMemory, _Mapping]] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("reserved", "fetch")
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    reserved: bool
    fetch: bool
    def __init__(self, reserved: bool = ..., fetch: bool = ...) -> None: ...

class CudaMemory(_message.Message):
    __slots__ = ("ipc_handle",)
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    ipc_handle: bytes
    def __init__(self, ipc_handle: _Optional[bytes] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("tensor", "origin", "extent", "dtype", "buffer", "offset", "strides")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    origin: _containers.RepeatedScalarFieldContainer[int]
    extent: _containers.RepeatedScalarFieldContainer[int]
    dtype: _types_pb2.Dtype
    buffer: int
    offset: int
    strides: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tensor: _Optional[int] = ..., origin: _Optional[_Iterable[int]] = ..., extent: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[_types_pb2.Dtype, str]] = ..., buffer: _Optional[int] = ..., offset: _Optional[int] = ..., strides: _Optional[_Iterable[int]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("shards", "delta", "start", "unsent_tensors", "unsent_elements")
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    UNSENT_TENSORS_FIELD_NUMBER: _ClassVar[int]
    UNSENT_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    delta: Delta
    start: int
    unsent_tensors: _containers.RepeatedScalarFieldContainer[int]
    unsent_elements: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., delta: _Optional[_Union[Delta, _Mapping]] = ..., start: _Optional[int] = ..., unsent_tensors: _Optional[_Iterable[int]] = ..., unsent_elements: _Optional[_Iterable[int]] = ...) -> None: ...

class Delta(_message.Message):
    __slots__ = ("buffer", "window_bytes", "windows")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    window_bytes: int
    windows: _containers.RepeatedCompositeFieldContainer[Offer]
    def __init__(self, buffer: _Optional[int] = ..., window_bytes: _Optional[int] = ..., windows: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("offer_id", "offer", "tensors", "last", "departs_at", "streamed", "infinite", "more_staged", "size", "skips_receipt")
    OFFER_ID_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    DEPARTS_AT_FIELD_NUMBER: _ClassVar[int]
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    INFINITE_FIELD_NUMBER: _ClassVar[int]
    MORE_STAGED_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SKIPS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    offer_id: int
    offer: Offer
    tensors: _containers.RepeatedCompositeFieldContainer[_types_pb2.TensorSpec]
    last: bool
    departs_at: int
    streamed: bool
    infinite: _containers.RepeatedScalarFieldContainer[int]
    more_staged: bool
    size: int
    skips_receipt: bool
    def __init__(self, offer_id: _Optional[int] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[_types_pb2.TensorSpec, _Mapping]]] = ..., last: bool = ..., departs_at: _Optional[int] = ..., streamed: bool = ..., infinite: _Optional[_Iterable[int]] = ..., more_staged: bool = ..., size: _Optional[int] = ..., skips_receipt: bool = ...) -> None: ...

class Seal(_message.Message):
    __slots__ = ("digests", "tensors", "indices")
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    digests: bytes
    tensors: int
    indices: bytes
    def __init__(self, digests: _Optional[bytes] = ..., tensors: _Optional[int] = ..., indices: _Optional[bytes] = ...) -> None: ...

class Forget(_message.Message):
    __slots__ = ("buffers", "offers")
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    buffers: _containers.RepeatedScalarFieldContainer[int]
    offers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, buffers: _Optional[_Iterable[int]] = ..., offers: _Optional[_Iterable[int]] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("size", "digest", "buffer")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    size: int
    digest: int
    buffer: int
    def __init__(self, size: _Optional[int] = ..., digest: _Optional[int] = ..., buffer: _Optional[int] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("transfer_id", "buffer", "bucket", "seal", "forget", "end", "probe", "sender")
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    transfer_id: str
    buffer: Buffer
    bucket: Bucket
    seal: Seal
    forget: Forget
    end: bool
    probe: Probe
    sender: str
    def __init__(self, transfer_id: _Optional[str] = ..., buffer: _Optional[_Union[Buffer, _Mapping]] = ..., bucket: _Optional[_Union[Bucket, _Mapping]] = ..., seal: _Optional[_Union[Seal, _Mapping]] = ..., forget: _Optional[_Union[Forget, _Mapping]] = ..., end: bool = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., sender: _Optional[str] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("transfer_id", "buckets", "failure", "answers_probe")
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_PROBE_FIELD_NUMBER: _ClassVar[int]
    transfer_id: str
    buckets: int
    failure: _types_pb2.Failure
    answers_probe: bool
    def __init__(self, transfer_id: _Optional[str] = ..., buckets: _Optional[int] = ..., failure: _Optional[_Union[_types_pb2.Failure, _Mapping]] = ..., answers_probe: bool = ...) -> None: ...
