from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Offer(_message.Message):
    __slots__ = ("buffers", "tensors")
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    buffers: _containers.RepeatedCompositeFieldContainer[Buffer]
    tensors: _containers.RepeatedCompositeFieldContainer[OfferedTensor]
    def __init__(self, buffers: _Optional[_Iterable[_Union[Buffer, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[OfferedTensor, _Mapping]]] = ...) -> None: ...

class Buffer(_message.Message):
    __slots__ = ("upload_id", "path", "cuda")
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    path: str
    cuda: CudaMemory
    def __init__(self, upload_id: _Optional[str] = ..., path: _Optional[str] = ..., cuda: _Optional[_Union[CudaMemory, _Mapping]] = ...) -> None: ...

class CudaMemory(_message.Message):
    __slots__ = ("ipc_handle", "size")
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ipc_handle: bytes
    size: int
    def __init__(self, ipc_handle: _Optional[bytes] = ..., size: _Optional[int] = ...) -> None: ...

class OfferedTensor(_message.Message):
    __slots__ = ("spec", "shards", "digest")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    spec: _types_pb2.TensorSpec
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    digest: int
    def __init__(self, spec: _Optional[_Union[_types_pb2.TensorSpec, _Mapping]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., digest: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("buffer", "offset", "origin", "extent")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    offset: int
    origin: _containers.RepeatedScalarFieldContainer[int]
    extent: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, buffer: _Optional[int] = ..., offset: _Optional[int] = ..., origin: _Optional[_Iterable[int]] = ..., extent: _Optional[_Iterable[int]] = ...) -> None: ...

class UploadTensorsRequest(_message.Message):
    __slots__ = ("size", "data")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    size: int
    data: bytes
    def __init__(self, size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadTensorsResponse(_message.Message):
    __slots__ = ("upload_id",)
    UPLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    upload_id: str
    def __init__(self, upload_id: _Optional[str] = ...) -> None: ...
