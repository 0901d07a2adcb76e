from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Capability(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CAPABILITY_UNSPECIFIED: _ClassVar[Capability]
    CAPABILITY_LORA: _ClassVar[Capability]
    CAPABILITY_SLEEP: _ClassVar[Capability]
    CAPABILITY_IN_FLIGHT_ABORT: _ClassVar[Capability]
    CAPABILITY_IN_FLIGHT_KEEP: _ClassVar[Capability]

class ReplicaState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REPLICA_STATE_UNSPECIFIED: _ClassVar[ReplicaState]
    REPLICA_STATE_SERVING: _ClassVar[ReplicaState]
    REPLICA_STATE_UPDATING: _ClassVar[ReplicaState]
    REPLICA_STATE_PAUSED: _ClassVar[ReplicaState]
    REPLICA_STATE_ASLEEP: _ClassVar[ReplicaState]
    REPLICA_STATE_NOT_READY: _ClassVar[ReplicaState]
CAPABILITY_UNSPECIFIED: Capability
CAPABILITY_LORA: Capability
CAPABILITY_SLEEP: Capability
CAPABILITY_IN_FLIGHT_ABORT: Capability
CAPABILITY_IN_FLIGHT_KEEP: Capability
REPLICA_STATE_UNSPECIFIED: ReplicaState
REPLICA_STATE_SERVING: ReplicaState
REPLICA_STATE_UPDATING: ReplicaState
REPLICA_STATE_PAUSED: ReplicaState
REPLICA_STATE_ASLEEP: ReplicaState
REPLICA_STATE_NOT_READY: ReplicaState

class WorkerStatus(_message.Message):
    __slots__ = ("rank", "address", "incarnation", "alive", "host", "pid", "device", "gpu_uuid", "link", "components", "methods")
    RANK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    GPU_UUID_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    METHODS_FIELD_NUMBER: _ClassVar[int]
    rank: _types_pb2.RankId
    address: str
    incarnation: str
    alive: bool
    host: str
    pid: int
    device: str
    gpu_uuid: str
    link: str
    components: _containers.RepeatedScalarFieldContainer[str]
    methods: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, rank: _Optional[_Union[_types_pb2.RankId, _Mapping]] = ..., address: _Optional[str] = ..., incarnation: _Optional[str] = ..., alive: bool = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., gpu_uuid: _Optional[str] = ..., link: _Optional[str] = ..., components: _Optional[_Iterable[str]] = ..., methods: _Optional[_Iterable[str]] = ...) -> None: ...

class ReplicaStatus(_message.Message):
    __slots__ = ("header", "engine", "engine_version", "model", "capabilities", "state", "ready", "not_ready", "paused", "asleep", "sleep_tags", "doubtful", "doubtful_count", "loras", "workers", "active_update_id", "running_requests", "waiting_requests", "path", "digest", "behind", "started", "can_roll_back", "awaited_loras", "warnings", "record", "label")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    NOT_READY_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    ASLEEP_FIELD_NUMBER: _ClassVar[int]
    SLEEP_TAGS_FIELD_NUMBER: _ClassVar[int]
    DOUBTFUL_FIELD_NUMBER: _ClassVar[int]
    DOUBTFUL_COUNT_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    CAN_ROLL_BACK_FIELD_NUMBER: _ClassVar[int]
    AWAITED_LORAS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    header: _types_pb2.Header
    engine: str
    engine_version: str
    model: str
    capabilities: _containers.RepeatedScalarFieldContainer[Capability]
    state: ReplicaState
    ready: bool
    not_ready: str
    paused: bool
    asleep: _containers.RepeatedScalarFieldContainer[str]
    sleep_tags: _containers.RepeatedScalarFieldContainer[str]
    doubtful: _containers.RepeatedScalarFieldContainer[str]
    doubtful_count: int
    loras: _containers.RepeatedCompositeFieldContainer[_types_pb2.Lora]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    active_update_id: str
    running_requests: int
    waiting_requests: int
    path: str
    digest: int
    behind: bool
    started: bool
    can_roll_back: bool
    awaited_loras: _containers.RepeatedCompositeFieldContainer[_types_pb2.Lora]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    record: bytes
    label: str
    def __init__(self, header: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., engine: _Optional[str] = ..., engine_version: _Optional[str] = ..., model: _Optional[str] = ..., capabilities: _Optional[_Iterable[_Union[Capability, str]]] = ..., state: _Optional[_Union[ReplicaState, str]] = ..., ready: bool = ..., not_ready: _Optional[str] = ..., paused: bool = ..., asleep: _Optional[_Iterable[str]] = ..., sleep_tags: _Optional[_Iterable[str]] = ..., doubtful: _Optional[_Iterable[str]] = ..., doubtful_count: _Optional[int] = ..., loras: _Optional[_Iterable[_Union[_types_pb2.Lora, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., active_update_id: _Optional[str] = ..., running_requests: _Optional[int] = ..., waiting_requests: _Optional[int] = ..., path: _Optional[str] = ..., digest: _Optional[int] = ..., behind: bool = ..., started: bool = ..., can_roll_back: bool = ..., awaited_loras: _Optional[_Iterable[_Union[_types_pb2.Lora, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., record: _Optional[bytes] = ..., label: _Optional[str] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ("record",)
    RECORD_FIELD_NUMBER: _ClassVar[int]
    record: bool
    def __init__(self, record: bool = ...) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("replicas", "gateway")
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    GATEWAY_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    gateway: bool
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ..., gateway: bool = ...) -> None: ...

class WatchStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchStatusResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ...) -> None: ...

class PauseRequest(_message.Message):
    __slots__ = ("in_flight",)
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    in_flight: _types_pb2.InFlight
    def __init__(self, in_flight: _Optional[_Union[_types_pb2.InFlight, str]] = ...) -> None: ...

class PauseResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ...) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ResumeResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ...) -> None: ...

class SleepRequest(_message.Message):
    __slots__ = ("level", "tags", "in_flight")
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    level: int
    tags: _containers.RepeatedScalarFieldContainer[str]
    in_flight: _types_pb2.InFlight
    def __init__(self, level: _Optional[int] = ..., tags: _Optional[_Iterable[str]] = ..., in_flight: _Optional[_Union[_types_pb2.InFlight, str]] = ...) -> None: ...

class SleepResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ...) -> None: ...

class WakeRequest(_message.Message):
    __slots__ = ("tags",)
    TAGS_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tags: _Optional[_Iterable[str]] = ...) -> None: ...

class WakeResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[ReplicaStatus, _Mapping]]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("json", "data")
    JSON_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    json: str
    data: bytes
    def __init__(self, json: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class CollectiveRpcRequest(_message.Message):
    __slots__ = ("method", "args", "kwargs", "stages", "ranks")
    class KwargsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Value
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
    METHOD_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    KWARGS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    method: str
    args: _containers.RepeatedCompositeFieldContainer[Value]
    kwargs: _containers.MessageMap[str, Value]
    stages: _containers.RepeatedScalarFieldContainer[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, method: _Optional[str] = ..., args: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., kwargs: _Optional[_Mapping[str, Value]] = ..., stages: _Optional[_Iterable[int]] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class RankResult(_message.Message):
    __slots__ = ("header", "value", "failure")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    header: _types_pb2.Header
    value: Value
    failure: _types_pb2.Failure
    def __init__(self, header: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., failure: _Optional[_Union[_types_pb2.Failure, _Mapping]] = ...) -> None: ...

class CollectiveRpcResponse(_message.Message):
    __slots__ = ("results",)
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[RankResult]
    def __init__(self, results: _Optional[_Iterable[_Union[RankResult, _Mapping]]] = ...) -> None: ...
