"""Each RPC that omnictl calls, with the types of its request and its reply. It does not import gRPC.

gRPC's generated stubs are bound to one channel. These are passed to a `Peer` instead, so the same code can call a
server, a replica in its own process, or a simulated one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from omnictl.internal.v1 import member_pb2, peer_pb2, remote_pb2, upload_pb2, worker_pb2
    from omnictl.v1 import engine_service_pb2 as engines
    from omnictl.v1 import lora_service_pb2 as loras
    from omnictl.v1 import weight_service_pb2 as weights

Request = TypeVar("Request", bound="Message")
Reply = TypeVar("Reply")


class Rpc(str, Generic[Request, Reply]):
    """An RPC's name. The type checker holds each call of it to `Request` and `Reply`."""


# EngineService
GetStatus: Rpc[engines.GetStatusRequest, engines.GetStatusResponse] = Rpc("GetStatus")
WatchStatus: Rpc[engines.WatchStatusRequest, engines.WatchStatusResponse] = Rpc("WatchStatus")
Pause: Rpc[engines.PauseRequest, engines.PauseResponse] = Rpc("Pause")
Resume: Rpc[engines.ResumeRequest, engines.ResumeResponse] = Rpc("Resume")
Sleep: Rpc[engines.SleepRequest, engines.SleepResponse] = Rpc("Sleep")
Wake: Rpc[engines.WakeRequest, engines.WakeResponse] = Rpc("Wake")
CollectiveRpc: Rpc[engines.CollectiveRpcRequest, engines.CollectiveRpcResponse] = Rpc("CollectiveRpc")

# LoraService
AddLora: Rpc[loras.AddLoraRequest, loras.AddLoraResponse] = Rpc("AddLora")
RemoveLora: Rpc[loras.RemoveLoraRequest, loras.RemoveLoraResponse] = Rpc("RemoveLora")
ListLoras: Rpc[loras.ListLorasRequest, loras.ListLorasResponse] = Rpc("ListLoras")

# WeightService
UpdateWeights: Rpc[weights.UpdateWeightsRequest, weights.UpdateWeightsResponse] = Rpc("UpdateWeights")
PlanUpdate: Rpc[weights.PlanUpdateRequest, weights.PlanUpdateResponse] = Rpc("PlanUpdate")
PrepareUpdate: Rpc[weights.PrepareUpdateRequest, weights.PrepareUpdateResponse] = Rpc("PrepareUpdate")
DrainUpdate: Rpc[weights.DrainUpdateRequest, weights.DrainUpdateResponse] = Rpc("DrainUpdate")
CommitUpdate: Rpc[weights.CommitUpdateRequest, weights.CommitUpdateResponse] = Rpc("CommitUpdate")
ReleaseUpdate: Rpc[weights.ReleaseUpdateRequest, weights.ReleaseUpdateResponse] = Rpc("ReleaseUpdate")
AbortUpdate: Rpc[weights.AbortUpdateRequest, weights.AbortUpdateResponse] = Rpc("AbortUpdate")
RenewLease: Rpc[weights.RenewLeaseRequest, weights.RenewLeaseResponse] = Rpc("RenewLease")
GetUpdate: Rpc[weights.GetUpdateRequest, weights.GetUpdateResponse] = Rpc("GetUpdate")
ListUpdates: Rpc[weights.ListUpdatesRequest, weights.ListUpdatesResponse] = Rpc("ListUpdates")
ReportFailure: Rpc[weights.ReportFailureRequest, weights.ReportFailureResponse] = Rpc("ReportFailure")
DescribeWeights: Rpc[weights.DescribeWeightsRequest, weights.DescribeWeightsResponse] = Rpc("DescribeWeights")
Rollback: Rpc[weights.RollbackRequest, weights.RollbackResponse] = Rpc("Rollback")

# MemberService
Align: Rpc[member_pb2.AlignRequest, member_pb2.AlignResponse] = Rpc("Align")

# PeerService
NamePeers: Rpc[peer_pb2.NamePeersRequest, peer_pb2.NamePeersResponse] = Rpc("NamePeers")
OpenOffer: Rpc[peer_pb2.OpenOfferRequest, peer_pb2.OpenOfferResponse] = Rpc("OpenOffer")

# OfferService
ListOffer: Rpc[peer_pb2.ListOfferRequest, peer_pb2.ListOfferResponse] = Rpc("ListOffer")
SendShards: Rpc[peer_pb2.SendShardsRequest, peer_pb2.SendShardsResponse] = Rpc("SendShards")

# RemoteService
Survey: Rpc[remote_pb2.SurveyRequest, remote_pb2.SurveyResponse] = Rpc("Survey")
ListSlices: Rpc[remote_pb2.ListSlicesRequest, remote_pb2.ListSlicesResponse] = Rpc("ListSlices")
OpenLink: Rpc[remote_pb2.OpenLinkRequest, remote_pb2.OpenLinkResponse] = Rpc("OpenLink")
PostFrames: Rpc[remote_pb2.PostFramesRequest, remote_pb2.PostFramesResponse] = Rpc("PostFrames")
OpenPair: Rpc[remote_pb2.OpenPairRequest, remote_pb2.OpenPairResponse] = Rpc("OpenPair")
Receive: Rpc[remote_pb2.ReceiveRequest, remote_pb2.ReceiveResponse] = Rpc("Receive")
Relay: Rpc[remote_pb2.RelayRequest, remote_pb2.RelayResponse] = Rpc("Relay")

# UploadService
PutChunk: Rpc[upload_pb2.PutChunkRequest, upload_pb2.PutChunkResponse] = Rpc("PutChunk")

# JoinService
Join: Rpc[worker_pb2.JoinRequest, worker_pb2.JoinResponse] = Rpc("Join")

# WorkerService
Stage: Rpc[worker_pb2.StageRequest, worker_pb2.StageResponse] = Rpc("Stage")
Drop: Rpc[worker_pb2.DropRequest, worker_pb2.DropResponse] = Rpc("Drop")
Collect: Rpc[worker_pb2.CollectRequest, worker_pb2.CollectResponse] = Rpc("Collect")
ListWeights: Rpc[worker_pb2.ListWeightsRequest, worker_pb2.ListWeightsResponse] = Rpc("ListWeights")
Stop: Rpc[worker_pb2.StopRequest, worker_pb2.StopResponse] = Rpc("Stop")
