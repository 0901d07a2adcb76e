from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AlignRequest(_message.Message):
    __slots__ = ("header", "loras", "weights", "tensors", "adapters")
    class AdaptersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    header: _types_pb2.Header
    loras: _containers.RepeatedCompositeFieldContainer[_types_pb2.Lora]
    weights: str
    tensors: _containers.RepeatedScalarFieldContainer[str]
    adapters: _containers.ScalarMap[str, str]
    def __init__(self, header: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., loras: _Optional[_Iterable[_Union[_types_pb2.Lora, _Mapping]]] = ..., weights: _Optional[str] = ..., tensors: _Optional[_Iterable[str]] = ..., adapters: _Optional[_Mapping[str, str]] = ...) -> None: ...

class AlignResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
