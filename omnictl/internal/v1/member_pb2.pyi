from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Stamp(_message.Message):
    __slots__ = ("run", "serial", "removals", "width", "update_id")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    REMOVALS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    run: str
    serial: int
    removals: int
    width: int
    update_id: str
    def __init__(self, run: _Optional[str] = ..., serial: _Optional[int] = ..., removals: _Optional[int] = ..., width: _Optional[int] = ..., update_id: _Optional[str] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("serial", "digest", "tensors", "path", "engine", "engine_digests", "component")
    class EngineDigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    serial: int
    digest: int
    tensors: bytes
    path: str
    engine: str
    engine_digests: _containers.ScalarMap[str, int]
    component: str
    def __init__(self, serial: _Optional[int] = ..., digest: _Optional[int] = ..., tensors: _Optional[bytes] = ..., path: _Optional[str] = ..., engine: _Optional[str] = ..., engine_digests: _Optional[_Mapping[str, int]] = ..., component: _Optional[str] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("stamp", "version", "update_id", "parts", "previous", "loras", "local_loras")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    LOCAL_LORAS_FIELD_NUMBER: _ClassVar[int]
    stamp: Stamp
    version: int
    update_id: str
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    previous: _containers.RepeatedCompositeFieldContainer[Part]
    loras: _containers.RepeatedCompositeFieldContainer[_types_pb2.Lora]
    local_loras: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, stamp: _Optional[_Union[Stamp, _Mapping]] = ..., version: _Optional[int] = ..., update_id: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., previous: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., loras: _Optional[_Iterable[_Union[_types_pb2.Lora, _Mapping]]] = ..., local_loras: _Optional[_Iterable[str]] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("base", "stamp", "digest")
    BASE_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    base: Record
    stamp: Stamp
    digest: int
    def __init__(self, base: _Optional[_Union[Record, _Mapping]] = ..., stamp: _Optional[_Union[Stamp, _Mapping]] = ..., digest: _Optional[int] = ...) -> None: ...

class AlignRequest(_message.Message):
    __slots__ = ("record", "incarnation", "seen")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    record: Record
    incarnation: str
    seen: Stamp
    def __init__(self, record: _Optional[_Union[Record, _Mapping]] = ..., incarnation: _Optional[str] = ..., seen: _Optional[_Union[Stamp, _Mapping]] = ...) -> None: ...

class AlignResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
