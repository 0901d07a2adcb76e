from omnictl.internal.v1 import link_pb2 as _link_pb2
from omnictl.internal.v1 import remote_pb2 as _remote_pb2
from omnictl.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NamePeersRequest(_message.Message):
    __slots__ = ("addresses",)
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class NamePeersResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class OpenOfferRequest(_message.Message):
    __slots__ = ("update_id", "run", "parts", "lora")
    UPDATE_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    update_id: str
    run: str
    parts: _containers.RepeatedScalarFieldContainer[int]
    lora: str
    def __init__(self, update_id: _Optional[str] = ..., run: _Optional[str] = ..., parts: _Optional[_Iterable[int]] = ..., lora: _Optional[str] = ...) -> None: ...

class OpenOfferResponse(_message.Message):
    __slots__ = ("offer",)
    OFFER_FIELD_NUMBER: _ClassVar[int]
    offer: PeerOffer
    def __init__(self, offer: _Optional[_Union[PeerOffer, _Mapping]] = ...) -> None: ...

class PeerOffer(_message.Message):
    __slots__ = ("id", "workers", "label", "wanted")
    ID_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    id: str
    workers: _containers.RepeatedScalarFieldContainer[str]
    label: str
    wanted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., workers: _Optional[_Iterable[str]] = ..., label: _Optional[str] = ..., wanted: _Optional[_Iterable[str]] = ...) -> None: ...

class ListOfferRequest(_message.Message):
    __slots__ = ("offer",)
    OFFER_FIELD_NUMBER: _ClassVar[int]
    offer: str
    def __init__(self, offer: _Optional[str] = ...) -> None: ...

class ListOfferResponse(_message.Message):
    __slots__ = ("tensors", "shards", "repacked", "peft_config", "adapter_tensors", "adapter_digests")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    REPACKED_FIELD_NUMBER: _ClassVar[int]
    PEFT_CONFIG_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_TENSORS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_types_pb2.TensorSpec]
    shards: _containers.RepeatedCompositeFieldContainer[_link_pb2.Shard]
    repacked: _containers.RepeatedScalarFieldContainer[str]
    peft_config: str
    adapter_tensors: _containers.RepeatedCompositeFieldContainer[_types_pb2.TensorSpec]
    adapter_digests: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_types_pb2.TensorSpec, _Mapping]]] = ..., shards: _Optional[_Iterable[_Union[_link_pb2.Shard, _Mapping]]] = ..., repacked: _Optional[_Iterable[str]] = ..., peft_config: _Optional[str] = ..., adapter_tensors: _Optional[_Iterable[_Union[_types_pb2.TensorSpec, _Mapping]]] = ..., adapter_digests: _Optional[_Iterable[int]] = ...) -> None: ...

class SendShardsRequest(_message.Message):
    __slots__ = ("offer", "shards", "to")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    offer: str
    shards: _containers.RepeatedCompositeFieldContainer[_link_pb2.Shard]
    to: _remote_pb2.RelayRequest
    def __init__(self, offer: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[_link_pb2.Shard, _Mapping]]] = ..., to: _Optional[_Union[_remote_pb2.RelayRequest, _Mapping]] = ...) -> None: ...

class SendShardsResponse(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digests: _Optional[_Iterable[int]] = ...) -> None: ...
