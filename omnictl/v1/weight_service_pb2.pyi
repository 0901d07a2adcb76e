from omnictl.v1 import offer_pb2 as _offer_pb2
from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UpdateState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UPDATE_STATE_UNSPECIFIED: _ClassVar[UpdateState]
    UPDATE_STATE_PREPARING: _ClassVar[UpdateState]
    UPDATE_STATE_PREPARED: _ClassVar[UpdateState]
    UPDATE_STATE_COMMITTING: _ClassVar[UpdateState]
    UPDATE_STATE_HELD: _ClassVar[UpdateState]
    UPDATE_STATE_COMMITTED: _ClassVar[UpdateState]
    UPDATE_STATE_ABORTED: _ClassVar[UpdateState]
    UPDATE_STATE_FAILED: _ClassVar[UpdateState]
    UPDATE_STATE_DRAINED: _ClassVar[UpdateState]

class UpdateKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UPDATE_KIND_UNSPECIFIED: _ClassVar[UpdateKind]
    UPDATE_KIND_WEIGHTS: _ClassVar[UpdateKind]
    UPDATE_KIND_ADAPTER: _ClassVar[UpdateKind]
    UPDATE_KIND_ROLLBACK: _ClassVar[UpdateKind]
    UPDATE_KIND_ENGINE: _ClassVar[UpdateKind]

class Evidence(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EVIDENCE_UNSPECIFIED: _ClassVar[Evidence]
    EVIDENCE_LIVE: _ClassVar[Evidence]
    EVIDENCE_LAST_COMMIT: _ClassVar[Evidence]
    EVIDENCE_CORRUPT: _ClassVar[Evidence]
UPDATE_STATE_UNSPECIFIED: UpdateState
UPDATE_STATE_PREPARING: UpdateState
UPDATE_STATE_PREPARED: UpdateState
UPDATE_STATE_COMMITTING: UpdateState
UPDATE_STATE_HELD: UpdateState
UPDATE_STATE_COMMITTED: UpdateState
UPDATE_STATE_ABORTED: UpdateState
UPDATE_STATE_FAILED: UpdateState
UPDATE_STATE_DRAINED: UpdateState
UPDATE_KIND_UNSPECIFIED: UpdateKind
UPDATE_KIND_WEIGHTS: UpdateKind
UPDATE_KIND_ADAPTER: UpdateKind
UPDATE_KIND_ROLLBACK: UpdateKind
UPDATE_KIND_ENGINE: UpdateKind
EVIDENCE_UNSPECIFIED: Evidence
EVIDENCE_LIVE: Evidence
EVIDENCE_LAST_COMMIT: Evidence
EVIDENCE_CORRUPT: Evidence

class Update(_message.Message):
    __slots__ = ("update_id", "version", "rewind", "partial", "component", "in_flight", "path", "transfer", "previous", "offer", "lora", "keep_previous", "engine_options", "digest", "grace_seconds")
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REWIND_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    KEEP_PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    update_id: str
    version: int
    rewind: bool
    partial: bool
    component: str
    in_flight: _types_pb2.InFlight
    path: str
    transfer: Transfer
    previous: bool
    offer: _offer_pb2.Offer
    lora: LoraTarget
    keep_previous: bool
    engine_options: _containers.RepeatedCompositeFieldContainer[EngineOption]
    digest: int
    grace_seconds: float
    def __init__(self, update_id: _Optional[str] = ..., version: _Optional[int] = ..., rewind: bool = ..., partial: bool = ..., component: _Optional[str] = ..., in_flight: _Optional[_Union[_types_pb2.InFlight, str]] = ..., path: _Optional[str] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ..., previous: bool = ..., offer: _Optional[_Union[_offer_pb2.Offer, _Mapping]] = ..., lora: _Optional[_Union[LoraTarget, _Mapping]] = ..., keep_previous: bool = ..., engine_options: _Optional[_Iterable[_Union[EngineOption, _Mapping]]] = ..., digest: _Optional[int] = ..., grace_seconds: _Optional[float] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("transfer_id", "manifest_fingerprint", "incarnations", "senders", "base_update_id")
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    INCARNATIONS_FIELD_NUMBER: _ClassVar[int]
    SENDERS_FIELD_NUMBER: _ClassVar[int]
    BASE_UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    transfer_id: str
    manifest_fingerprint: bytes
    incarnations: _containers.RepeatedScalarFieldContainer[str]
    senders: int
    base_update_id: str
    def __init__(self, transfer_id: _Optional[str] = ..., manifest_fingerprint: _Optional[bytes] = ..., incarnations: _Optional[_Iterable[str]] = ..., senders: _Optional[int] = ..., base_update_id: _Optional[str] = ...) -> None: ...

class LoraTarget(_message.Message):
    __slots__ = ("name", "peft_config", "adapter")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PEFT_CONFIG_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    peft_config: str
    adapter: str
    def __init__(self, name: _Optional[str] = ..., peft_config: _Optional[str] = ..., adapter: _Optional[str] = ...) -> None: ...

class EngineOption(_message.Message):
    __slots__ = ("name", "flag", "number", "text")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    name: str
    flag: bool
    number: int
    text: str
    def __init__(self, name: _Optional[str] = ..., flag: bool = ..., number: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class UpdateStatus(_message.Message):
    __slots__ = ("header", "update_id", "state", "version", "failure", "tensors", "bytes", "replayed_bytes", "reloaded_bytes", "pause_seconds", "lineage", "digest", "superseded", "behind", "record", "stale")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RELOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    BEHIND_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    header: _types_pb2.Header
    update_id: str
    state: UpdateState
    version: int
    failure: _types_pb2.Failure
    tensors: int
    bytes: int
    replayed_bytes: int
    reloaded_bytes: int
    pause_seconds: float
    lineage: int
    digest: int
    superseded: bool
    behind: str
    record: bytes
    stale: bool
    def __init__(self, header: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., update_id: _Optional[str] = ..., state: _Optional[_Union[UpdateState, str]] = ..., version: _Optional[int] = ..., failure: _Optional[_Union[_types_pb2.Failure, _Mapping]] = ..., tensors: _Optional[int] = ..., bytes: _Optional[int] = ..., replayed_bytes: _Optional[int] = ..., reloaded_bytes: _Optional[int] = ..., pause_seconds: _Optional[float] = ..., lineage: _Optional[int] = ..., digest: _Optional[int] = ..., superseded: bool = ..., behind: _Optional[str] = ..., record: _Optional[bytes] = ..., stale: bool = ...) -> None: ...

class UpdateWeightsRequest(_message.Message):
    __slots__ = ("update", "min_replicas")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    MIN_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    update: Update
    min_replicas: int
    def __init__(self, update: _Optional[_Union[Update, _Mapping]] = ..., min_replicas: _Optional[int] = ...) -> None: ...

class UpdateWeightsResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class PlanUpdateRequest(_message.Message):
    __slots__ = ("tensors", "component", "partial", "min_replicas", "beginning")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    MIN_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    BEGINNING_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_types_pb2.TensorSpec]
    component: str
    partial: bool
    min_replicas: int
    beginning: bool
    def __init__(self, tensors: _Optional[_Iterable[_Union[_types_pb2.TensorSpec, _Mapping]]] = ..., component: _Optional[str] = ..., partial: bool = ..., min_replicas: _Optional[int] = ..., beginning: bool = ...) -> None: ...

class UpdatePlan(_message.Message):
    __slots__ = ("header", "manifest_fingerprint", "dtypes", "patchable")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    PATCHABLE_FIELD_NUMBER: _ClassVar[int]
    header: _types_pb2.Header
    manifest_fingerprint: bytes
    dtypes: _containers.RepeatedScalarFieldContainer[_types_pb2.Dtype]
    patchable: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, header: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., manifest_fingerprint: _Optional[bytes] = ..., dtypes: _Optional[_Iterable[_Union[_types_pb2.Dtype, str]]] = ..., patchable: _Optional[_Iterable[bool]] = ...) -> None: ...

class PlanUpdateResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdatePlan]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdatePlan, _Mapping]]] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("update_id", "lease_id")
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    update_id: str
    lease_id: str
    def __init__(self, update_id: _Optional[str] = ..., lease_id: _Optional[str] = ...) -> None: ...

class PrepareUpdateRequest(_message.Message):
    __slots__ = ("update", "lease_id", "lease_seconds", "min_replicas", "keeps_record")
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MIN_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_RECORD_FIELD_NUMBER: _ClassVar[int]
    update: Update
    lease_id: str
    lease_seconds: float
    min_replicas: int
    keeps_record: bool
    def __init__(self, update: _Optional[_Union[Update, _Mapping]] = ..., lease_id: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., min_replicas: _Optional[int] = ..., keeps_record: bool = ...) -> None: ...

class PrepareUpdateResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class DrainUpdateRequest(_message.Message):
    __slots__ = ("lease", "take_turn")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    TAKE_TURN_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    take_turn: bool
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., take_turn: bool = ...) -> None: ...

class DrainUpdateResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class CommitUpdateRequest(_message.Message):
    __slots__ = ("lease", "hold", "version", "lineage", "terms")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    hold: bool
    version: int
    lineage: int
    terms: bytes
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., hold: bool = ..., version: _Optional[int] = ..., lineage: _Optional[int] = ..., terms: _Optional[bytes] = ...) -> None: ...

class CommitUpdateResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class ReleaseUpdateRequest(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ...) -> None: ...

class ReleaseUpdateResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class AbortUpdateRequest(_message.Message):
    __slots__ = ("lease", "missed", "record")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    missed: Update
    record: bytes
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., missed: _Optional[_Union[Update, _Mapping]] = ..., record: _Optional[bytes] = ...) -> None: ...

class AbortUpdateResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class RenewLeaseRequest(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ...) -> None: ...

class RenewLeaseResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class GetUpdateRequest(_message.Message):
    __slots__ = ("update_id",)
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    update_id: str
    def __init__(self, update_id: _Optional[str] = ...) -> None: ...

class GetUpdateResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...

class UpdateEntry(_message.Message):
    __slots__ = ("update_id", "lease_id", "kind", "adapter", "version", "time", "seconds", "failure", "replicas", "label")
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    update_id: str
    lease_id: str
    kind: UpdateKind
    adapter: str
    version: int
    time: float
    seconds: float
    failure: _types_pb2.Failure
    replicas: _containers.RepeatedScalarFieldContainer[str]
    label: str
    def __init__(self, update_id: _Optional[str] = ..., lease_id: _Optional[str] = ..., kind: _Optional[_Union[UpdateKind, str]] = ..., adapter: _Optional[str] = ..., version: _Optional[int] = ..., time: _Optional[float] = ..., seconds: _Optional[float] = ..., failure: _Optional[_Union[_types_pb2.Failure, _Mapping]] = ..., replicas: _Optional[_Iterable[str]] = ..., label: _Optional[str] = ...) -> None: ...

class ListUpdatesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListUpdatesResponse(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[UpdateEntry]
    def __init__(self, updates: _Optional[_Iterable[_Union[UpdateEntry, _Mapping]]] = ...) -> None: ...

class ReportFailureRequest(_message.Message):
    __slots__ = ("update",)
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    update: UpdateEntry
    def __init__(self, update: _Optional[_Union[UpdateEntry, _Mapping]] = ...) -> None: ...

class ReportFailureResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeWeightsRequest(_message.Message):
    __slots__ = ("component", "digests", "any_replica", "lora")
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ANY_REPLICA_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    component: str
    digests: bool
    any_replica: bool
    lora: str
    def __init__(self, component: _Optional[str] = ..., digests: bool = ..., any_replica: bool = ..., lora: _Optional[str] = ...) -> None: ...

class RankDigest(_message.Message):
    __slots__ = ("rank", "digest", "elements", "part")
    RANK_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    rank: _types_pb2.RankId
    digest: int
    elements: int
    part: int
    def __init__(self, rank: _Optional[_Union[_types_pb2.RankId, _Mapping]] = ..., digest: _Optional[int] = ..., elements: _Optional[int] = ..., part: _Optional[int] = ...) -> None: ...

class WeightInfo(_message.Message):
    __slots__ = ("spec", "digest", "evidence", "ranks", "written", "aliases", "block_scales")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SCALES_FIELD_NUMBER: _ClassVar[int]
    spec: _types_pb2.TensorSpec
    digest: int
    evidence: Evidence
    ranks: _containers.RepeatedCompositeFieldContainer[RankDigest]
    written: bool
    aliases: _containers.RepeatedScalarFieldContainer[str]
    block_scales: _types_pb2.TensorSpec
    def __init__(self, spec: _Optional[_Union[_types_pb2.TensorSpec, _Mapping]] = ..., digest: _Optional[int] = ..., evidence: _Optional[_Union[Evidence, str]] = ..., ranks: _Optional[_Iterable[_Union[RankDigest, _Mapping]]] = ..., written: bool = ..., aliases: _Optional[_Iterable[str]] = ..., block_scales: _Optional[_Union[_types_pb2.TensorSpec, _Mapping]] = ...) -> None: ...

class DescribeWeightsResponse(_message.Message):
    __slots__ = ("header", "weights", "skipped", "peft_config")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    PEFT_CONFIG_FIELD_NUMBER: _ClassVar[int]
    header: _types_pb2.Header
    weights: _containers.RepeatedCompositeFieldContainer[WeightInfo]
    skipped: _containers.RepeatedScalarFieldContainer[str]
    peft_config: str
    def __init__(self, header: _Optional[_Union[_types_pb2.Header, _Mapping]] = ..., weights: _Optional[_Iterable[_Union[WeightInfo, _Mapping]]] = ..., skipped: _Optional[_Iterable[str]] = ..., peft_config: _Optional[str] = ...) -> None: ...

class RollbackRequest(_message.Message):
    __slots__ = ("update_id", "in_flight", "grace_seconds", "lora")
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    GRACE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    update_id: str
    in_flight: _types_pb2.InFlight
    grace_seconds: float
    lora: str
    def __init__(self, update_id: _Optional[str] = ..., in_flight: _Optional[_Union[_types_pb2.InFlight, str]] = ..., grace_seconds: _Optional[float] = ..., lora: _Optional[str] = ...) -> None: ...

class RollbackResponse(_message.Message):
    __slots__ = ("replicas",)
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    replicas: _containers.RepeatedCompositeFieldContainer[UpdateStatus]
    def __init__(self, replicas: _Optional[_Iterable[_Union[UpdateStatus, _Mapping]]] = ...) -> None: ...
