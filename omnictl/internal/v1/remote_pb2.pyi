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
    __slots__ = ("incarnation", "host_free", "device_free", "nccl_obstacle", "nccl_version", "nccl_gpu", "versions", "settings", "shm_free", "nccl_without_cumem", "node", "node_free")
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
    def __init__(self, incarnation: _Optional[str] = ..., host_free: _Optional[int] = ..., device_free: _Optional[int] = ..., nccl_obstacle: _Optional[str] = ..., nccl_version: _Optional[str] = ..., nccl_gpu: _Optional[str] = ..., versions: _Optional[_Mapping[str, str]] = ..., settings: _Optional[_Mapping[str, str]] = ..., shm_free: _Optional[int] = ..., nccl_without_cumem: bool = ..., node: _Optional[str] = ..., node_free: _Optional[int] = ...) -> None: ...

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

class TakeTurnRequest(_message.Message):
    __slots__ = ("link",)
    LINK_FIELD_NUMBER: _ClassVar[int]
    link: str
    def __init__(self, link: _Optional[str] = ...) -> None: ...

class TakeTurnResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OfferGroupRequest(_message.Message):
    __slots__ = ("link", "transport", "rank", "size", "sender_host")
    LINK_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SENDER_HOST_FIELD_NUMBER: _ClassVar[int]
    link: str
    transport: str
    rank: int
    size: int
    sender_host: str
    def __init__(self, link: _Optional[str] = ..., transport: _Optional[str] = ..., rank: _Optional[int] = ..., size: _Optional[int] = ..., sender_host: _Optional[str] = ...) -> None: ...

class OfferGroupResponse(_message.Message):
    __slots__ = ("card",)
    CARD_FIELD_NUMBER: _ClassVar[int]
    card: bytes
    def __init__(self, card: _Optional[bytes] = ...) -> None: ...

class FormGroupRequest(_message.Message):
    __slots__ = ("link", "cards")
    LINK_FIELD_NUMBER: _ClassVar[int]
    CARDS_FIELD_NUMBER: _ClassVar[int]
    link: str
    cards: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, link: _Optional[str] = ..., cards: _Optional[_Iterable[bytes]] = ...) -> None: ...

class FormGroupResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LandRequest(_message.Message):
    __slots__ = ("link", "buffer", "offset", "size")
    LINK_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    link: str
    buffer: int
    offset: int
    size: int
    def __init__(self, link: _Optional[str] = ..., buffer: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class LandResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaveGroupRequest(_message.Message):
    __slots__ = ("link",)
    LINK_FIELD_NUMBER: _ClassVar[int]
    link: str
    def __init__(self, link: _Optional[str] = ...) -> None: ...

class LeaveGroupResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
