from omnictl.internal.v1 import link_pb2 as _link_pb2
from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SurveyRequest(_message.Message):
    __slots__ = ("details",)
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    details: bool
    def __init__(self, details: bool = ...) -> None: ...

class SurveyResponse(_message.Message):
    __slots__ = ("incarnation", "host_free", "device_free", "nccl_obstacle", "nccl_version", "nccl_gpu", "versions", "settings", "shm_free", "nccl_without_cumem", "node", "node_free", "slices")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HOST_FREE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FREE_FIELD_NUMBER: _ClassVar[int]
    NCCL_OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    NCCL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NCCL_GPU_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SHM_FREE_FIELD_NUMBER: _ClassVar[int]
    NCCL_WITHOUT_CUMEM_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    NODE_FREE_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    incarnation: str
    host_free: int
    device_free: int
    nccl_obstacle: str
    nccl_version: str
    nccl_gpu: str
    versions: _containers.ScalarMap[str, str]
    settings: _containers.ScalarMap[str, str]
    shm_free: int
    nccl_without_cumem: bool
    node: str
    node_free: int
    slices: int
    def __init__(self, incarnation: _Optional[str] = ..., host_free: _Optional[int] = ..., device_free: _Optional[int] = ..., nccl_obstacle: _Optional[str] = ..., nccl_version: _Optional[str] = ..., nccl_gpu: _Optional[str] = ..., versions: _Optional[_Mapping[str, str]] = ..., settings: _Optional[_Mapping[str, str]] = ..., shm_free: _Optional[int] = ..., nccl_without_cumem: bool = ..., node: _Optional[str] = ..., node_free: _Optional[int] = ..., slices: _Optional[int] = ...) -> None: ...

class Slices(_message.Message):
    __slots__ = ("id", "keys", "choices", "boxes", "share")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    id: int
    keys: bytes
    choices: _containers.RepeatedScalarFieldContainer[int]
    boxes: _containers.RepeatedCompositeFieldContainer[Boxes]
    share: float
    def __init__(self, id: _Optional[int] = ..., keys: _Optional[bytes] = ..., choices: _Optional[_Iterable[int]] = ..., boxes: _Optional[_Iterable[_Union[Boxes, _Mapping]]] = ..., share: _Optional[float] = ...) -> None: ...

class Boxes(_message.Message):
    __slots__ = ("numbers",)
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, numbers: _Optional[_Iterable[int]] = ...) -> None: ...

class ListSlicesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListSlicesResponse(_message.Message):
    __slots__ = ("slices",)
    SLICES_FIELD_NUMBER: _ClassVar[int]
    slices: Slices
    def __init__(self, slices: _Optional[_Union[Slices, _Mapping]] = ...) -> None: ...

class OpenLinkRequest(_message.Message):
    __slots__ = ("link",)
    LINK_FIELD_NUMBER: _ClassVar[int]
    link: str
    def __init__(self, link: _Optional[str] = ...) -> None: ...

class OpenLinkResponse(_message.Message):
    __slots__ = ("receipt",)
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    receipt: _link_pb2.Receipt
    def __init__(self, receipt: _Optional[_Union[_link_pb2.Receipt, _Mapping]] = ...) -> None: ...

class PostFramesRequest(_message.Message):
    __slots__ = ("link", "frames", "failure")
    LINK_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    link: str
    frames: _containers.RepeatedCompositeFieldContainer[_link_pb2.Frame]
    failure: _types_pb2.Failure
    def __init__(self, link: _Optional[str] = ..., frames: _Optional[_Iterable[_Union[_link_pb2.Frame, _Mapping]]] = ..., failure: _Optional[_Union[_types_pb2.Failure, _Mapping]] = ...) -> None: ...

class PostFramesResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenPairRequest(_message.Message):
    __slots__ = ("pair", "transport", "host", "handshake")
    PAIR_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    HANDSHAKE_FIELD_NUMBER: _ClassVar[int]
    pair: str
    transport: str
    host: str
    handshake: bytes
    def __init__(self, pair: _Optional[str] = ..., transport: _Optional[str] = ..., host: _Optional[str] = ..., handshake: _Optional[bytes] = ...) -> None: ...

class OpenPairResponse(_message.Message):
    __slots__ = ("handshake",)
    HANDSHAKE_FIELD_NUMBER: _ClassVar[int]
    handshake: bytes
    def __init__(self, handshake: _Optional[bytes] = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("link", "serial", "buffer", "size", "on_host")
    LINK_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    ON_HOST_FIELD_NUMBER: _ClassVar[int]
    link: str
    serial: int
    buffer: int
    size: int
    on_host: bool
    def __init__(self, link: _Optional[str] = ..., serial: _Optional[int] = ..., buffer: _Optional[int] = ..., size: _Optional[int] = ..., on_host: bool = ...) -> None: ...

class ReceiveRequest(_message.Message):
    __slots__ = ("pair", "payload")
    PAIR_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    pair: str
    payload: Payload
    def __init__(self, pair: _Optional[str] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ...) -> None: ...

class ReceiveResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RelayRequest(_message.Message):
    __slots__ = ("link", "transport", "address", "payload")
    LINK_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    link: str
    transport: str
    address: str
    payload: Payload
    def __init__(self, link: _Optional[str] = ..., transport: _Optional[str] = ..., address: _Optional[str] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ...) -> None: ...

class RelayResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
