from omnictl.internal.v1 import peer_pb2 as _peer_pb2
from omnictl.v1 import engine_service_pb2 as _engine_service_pb2
from omnictl.v1 import types_pb2 as _types_pb2
from omnictl.v1 import weight_service_pb2 as _weight_service_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinRequest(_message.Message):
    __slots__ = ("secret", "worker", "needed", "failure", "infinite")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    NEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    INFINITE_FIELD_NUMBER: _ClassVar[int]
    secret: str
    worker: _engine_service_pb2.WorkerStatus
    needed: _containers.RepeatedScalarFieldContainer[str]
    failure: _types_pb2.Failure
    infinite: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, secret: _Optional[str] = ..., worker: _Optional[_Union[_engine_service_pb2.WorkerStatus, _Mapping]] = ..., needed: _Optional[_Iterable[str]] = ..., failure: _Optional[_Union[_types_pb2.Failure, _Mapping]] = ..., infinite: _Optional[_Iterable[str]] = ...) -> None: ...

class JoinResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StageRequest(_message.Message):
    __slots__ = ("secret", "key", "update", "roots", "infinite", "peer")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    INFINITE_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    secret: str
    key: int
    update: _weight_service_pb2.Update
    roots: _containers.RepeatedScalarFieldContainer[str]
    infinite: _containers.RepeatedScalarFieldContainer[str]
    peer: _peer_pb2.PeerOffer
    def __init__(self, secret: _Optional[str] = ..., key: _Optional[int] = ..., update: _Optional[_Union[_weight_service_pb2.Update, _Mapping]] = ..., roots: _Optional[_Iterable[str]] = ..., infinite: _Optional[_Iterable[str]] = ..., peer: _Optional[_Union[_peer_pb2.PeerOffer, _Mapping]] = ...) -> None: ...

class StageResponse(_message.Message):
    __slots__ = ("tensors", "bytes", "digest")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    tensors: int
    bytes: int
    digest: int
    def __init__(self, tensors: _Optional[int] = ..., bytes: _Optional[int] = ..., digest: _Optional[int] = ...) -> None: ...

class DropRequest(_message.Message):
    __slots__ = ("secret", "key")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    secret: str
    key: int
    def __init__(self, secret: _Optional[str] = ..., key: _Optional[int] = ...) -> None: ...

class DropResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListWeightsRequest(_message.Message):
    __slots__ = ("secret", "component")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    secret: str
    component: str
    def __init__(self, secret: _Optional[str] = ..., component: _Optional[str] = ...) -> None: ...

class ListWeightsResponse(_message.Message):
    __slots__ = ("described",)
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    described: Described
    def __init__(self, described: _Optional[_Union[Described, _Mapping]] = ...) -> None: ...

class CollectRequest(_message.Message):
    __slots__ = ("secret", "command")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    secret: str
    command: int
    def __init__(self, secret: _Optional[str] = ..., command: _Optional[int] = ...) -> None: ...

class CollectResponse(_message.Message):
    __slots__ = ("outcome",)
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    outcome: Outcome
    def __init__(self, outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ("secret",)
    SECRET_FIELD_NUMBER: _ClassVar[int]
    secret: str
    def __init__(self, secret: _Optional[str] = ...) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Command(_message.Message):
    __slots__ = ("id", "start", "plan", "write", "load_lora", "unload_lora", "describe", "call", "undo", "describe_lora", "adopt", "fingerprint", "offer", "withdraw", "traceparent")
    ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    LOAD_LORA_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_LORA_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_LORA_FIELD_NUMBER: _ClassVar[int]
    ADOPT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    id: int
    start: Start
    plan: PlanManifest
    write: Write
    load_lora: LoadLora
    unload_lora: int
    describe: _weight_service_pb2.DescribeWeightsRequest
    call: _engine_service_pb2.CollectiveRpcRequest
    undo: Write
    describe_lora: int
    adopt: _types_pb2.Header
    fingerprint: bool
    offer: OpenOffer
    withdraw: str
    traceparent: str
    def __init__(self, id: _Optional[int] = ..., start: _Optional[_Union[Start, _Mapping]] = ..., plan: _Optional[_Union[PlanManifest, _Mapping]] = ..., write: _Optional[_Union[Write, _Mapping]] = ..., load_lora: _Optional[_Union[LoadLora, _Mapping]] = ..., unload_lora: _Optional[int] = ..., describe: _Optional[_Union[_weight_service_pb2.DescribeWeightsRequest, _Mapping]] = ..., call: _Optional[_Union[_engine_service_pb2.CollectiveRpcRequest, _Mapping]] = ..., undo: _Optional[_Union[Write, _Mapping]] = ..., describe_lora: _Optional[int] = ..., adopt: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., fingerprint: bool = ..., offer: _Optional[_Union[OpenOffer, _Mapping]] = ..., withdraw: _Optional[str] = ..., traceparent: _Optional[str] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("replica", "secret", "token", "insecure", "methods", "telemetry", "tls")
    class TelemetryEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    INSECURE_FIELD_NUMBER: _ClassVar[int]
    METHODS_FIELD_NUMBER: _ClassVar[int]
    TELEMETRY_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    replica: str
    secret: str
    token: str
    insecure: bool
    methods: _containers.RepeatedScalarFieldContainer[str]
    telemetry: _containers.ScalarMap[str, str]
    tls: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, replica: _Optional[str] = ..., secret: _Optional[str] = ..., token: _Optional[str] = ..., insecure: bool = ..., methods: _Optional[_Iterable[str]] = ..., telemetry: _Optional[_Mapping[str, str]] = ..., tls: _Optional[_Iterable[str]] = ...) -> None: ...

class PlanManifest(_message.Message):
    __slots__ = ("fingerprint", "tensors", "component", "key", "beginning")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    BEGINNING_FIELD_NUMBER: _ClassVar[int]
    fingerprint: bytes
    tensors: _containers.RepeatedCompositeFieldContainer[_types_pb2.TensorSpec]
    component: str
    key: int
    beginning: bool
    def __init__(self, fingerprint: _Optional[bytes] = ..., tensors: _Optional[_Iterable[_Union[_types_pb2.TensorSpec, _Mapping]]] = ..., component: _Optional[str] = ..., key: _Optional[int] = ..., beginning: bool = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("key", "version", "seconds")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    key: int
    version: int
    seconds: float
    def __init__(self, key: _Optional[int] = ..., version: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class OpenOffer(_message.Message):
    __slots__ = ("id", "adapter_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    adapter_id: int
    def __init__(self, id: _Optional[str] = ..., adapter_id: _Optional[int] = ...) -> None: ...

class LoadLora(_message.Message):
    __slots__ = ("key", "id")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    key: int
    id: int
    def __init__(self, key: _Optional[int] = ..., id: _Optional[int] = ...) -> None: ...

class RankManifest(_message.Message):
    __slots__ = ("tensors", "elements", "parts", "dtypes", "missing", "needed", "patchable", "beside")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    NEEDED_FIELD_NUMBER: _ClassVar[int]
    PATCHABLE_FIELD_NUMBER: _ClassVar[int]
    BESIDE_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_types_pb2.TensorSpec]
    elements: bytes
    parts: bytes
    dtypes: _containers.RepeatedScalarFieldContainer[_types_pb2.Dtype]
    missing: _containers.RepeatedScalarFieldContainer[str]
    needed: _containers.RepeatedScalarFieldContainer[str]
    patchable: _containers.RepeatedScalarFieldContainer[bool]
    beside: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_types_pb2.TensorSpec, _Mapping]]] = ..., elements: _Optional[bytes] = ..., parts: _Optional[bytes] = ..., dtypes: _Optional[_Iterable[_Union[_types_pb2.Dtype, str]]] = ..., missing: _Optional[_Iterable[str]] = ..., needed: _Optional[_Iterable[str]] = ..., patchable: _Optional[_Iterable[bool]] = ..., beside: _Optional[_Iterable[str]] = ...) -> None: ...

class Written(_message.Message):
    __slots__ = ("digests", "expected", "replayed_bytes", "reloaded_bytes", "manifest", "touched", "changed")
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RELOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    TOUCHED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    digests: bytes
    expected: bytes
    replayed_bytes: int
    reloaded_bytes: int
    manifest: RankManifest
    touched: bool
    changed: bool
    def __init__(self, digests: _Optional[bytes] = ..., expected: _Optional[bytes] = ..., replayed_bytes: _Optional[int] = ..., reloaded_bytes: _Optional[int] = ..., manifest: _Optional[_Union[RankManifest, _Mapping]] = ..., touched: bool = ..., changed: bool = ...) -> None: ...

class Described(_message.Message):
    __slots__ = ("weights", "skipped", "peft_config")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    PEFT_CONFIG_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedCompositeFieldContainer[_weight_service_pb2.WeightInfo]
    skipped: _containers.RepeatedScalarFieldContainer[str]
    peft_config: str
    def __init__(self, weights: _Optional[_Iterable[_Union[_weight_service_pb2.WeightInfo, _Mapping]]] = ..., skipped: _Optional[_Iterable[str]] = ..., peft_config: _Optional[str] = ...) -> None: ...

class Unbound(_message.Message):
    __slots__ = ("modules",)
    MODULES_FIELD_NUMBER: _ClassVar[int]
    modules: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, modules: _Optional[_Iterable[str]] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("rank", "failure", "manifest", "written", "described", "value", "unbound", "command")
    RANK_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    UNBOUND_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    rank: _types_pb2.RankId
    failure: _types_pb2.Failure
    manifest: RankManifest
    written: Written
    described: Described
    value: _engine_service_pb2.Value
    unbound: Unbound
    command: int
    def __init__(self, rank: _Optional[_Union[_types_pb2.RankId, _Mapping]] = ..., failure: _Optional[_Union[_types_pb2.Failure, _Mapping]] = ..., manifest: _Optional[_Union[RankManifest, _Mapping]] = ..., written: _Optional[_Union[Written, _Mapping]] = ..., described: _Optional[_Union[Described, _Mapping]] = ..., value: _Optional[_Union[_engine_service_pb2.Value, _Mapping]] = ..., unbound: _Optional[_Union[Unbound, _Mapping]] = ..., command: _Optional[int] = ...) -> None: ...
