from omnictl.v1 import types_pb2 as _types_pb2
from omnictl.v1 import weight_service_pb2 as _weight_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AddLoraRequest(_message.Message):
    __slots__ = ("name", "path", "peft_config", "adapter", "component", "in_flight", "update_id", "grace_seconds", "version", "rewind", "keep_previous")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    PEFT_CONFIG_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REWIND_FIELD_NUMBER: _ClassVar[int]
    KEEP_PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    peft_config: str
    adapter: str
    component: str
    in_flight: _types_pb2.InFlight
    update_id: str
    grace_seconds: float
    version: int
    rewind: bool
    keep_previous: bool
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., peft_config: _Optional[str] = ..., adapter: _Optional[str] = ..., component: _Optional[str] = ..., in_flight: _Optional[_Union[_types_pb2.InFlight, str]] = ..., update_id: _Optional[str] = ..., grace_seconds: _Optional[float] = ..., version: _Optional[int] = ..., rewind: bool = ..., keep_previous: bool = ...) -> None: ...

class AddLoraResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[_weight_service_pb2.UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[_weight_service_pb2.UpdateStatus, _Mapping]]] = ...) -> None: ...

class RemoveLoraRequest(_message.Message):
    __slots__ = ("name", "replicas", "update_ids")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_IDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    replicas: int
    update_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., replicas: _Optional[int] = ..., update_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class ReplicaLoras(_message.Message):
    __slots__ = ("header", "loras")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    header: _types_pb2.Header
    loras: _containers.RepeatedCompositeFieldContainer[_types_pb2.Lora]
    def __init__(self, header: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., loras: _Optional[_Iterable[_Union[_types_pb2.Lora, _Mapping]]] = ...) -> None: ...

class RemoveLoraResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaLoras]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaLoras, _Mapping]]] = ...) -> None: ...

class ListLorasRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListLorasResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaLoras]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaLoras, _Mapping]]] = ...) -> None: ...
