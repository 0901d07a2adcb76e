"""The omnictl.v1 calls, as a replica answers them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from omnictl import telemetry, upload
from omnictl.deadline import Deadline
from omnictl.internal.v1.upload_pb2 import PutChunkRequest, PutChunkResponse
from omnictl.internal.v1.worker_pb2 import JoinRequest, JoinResponse
from omnictl.record import lags
from omnictl.replica.catch_up import CatchUp
from omnictl.replica.control import Control
from omnictl.replica.describe import describe_weights
from omnictl.replica.engine_write import EngineWrite
from omnictl.replica.machine import Machine
from omnictl.replica.updates import Updates
from omnictl.threads import SharedAnswers
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import lora_service_pb2 as loras
from omnictl.v1 import weight_service_pb2 as weights
from omnictl.v1.offer_pb2 import UploadTensorsRequest, UploadTensorsResponse
from omnictl.v1.types_pb2 import InFlight


class Service(Updates):
    def __init__(self, machine: Machine, roots: Sequence[str] | None) -> None:
        super().__init__(machine, roots)
        self.control = Control(machine)
        self.catch_up = CatchUp(machine, self)
        self._listings: SharedAnswers[list[weights.DescribeWeightsResponse]] = SharedAnswers()

    def tick(self) -> None:
        """The periodic work: probes the workers, ends lapsed leases, unloads adapters and sets the gauges."""
        self._machine.watch_workers()
        self._leases.end_lapsed()
        self._adapters.unload_retired()
        self._history.tick()
        header = self._machine.state.header
        telemetry.record("version", header.version, header.replica)
        with self._machine.changed:
            held, awaited = self._state.loras.values(), self._state.awaited
        telemetry.set_for_adapters("adapter_version", {lora.name: lora.version for lora in held}, header.replica)
        telemetry.set_for_adapters("adapter_lag", lags(held, awaited), header.replica)
        telemetry.record("ready", int(self._machine.gate.refusal() is None), header.replica)

    def begin_write(self, in_flight: InFlight, lease_seconds: float, deadline: Deadline) -> EngineWrite:
        return EngineWrite(self._machine, self._leases, in_flight, lease_seconds, deadline)

    def Join(self, request: JoinRequest, _: Deadline) -> JoinResponse:
        self._machine.ranks.join(request)
        return JoinResponse()

    def UpdateWeights(self, request: weights.UpdateWeightsRequest, deadline: Deadline) -> weights.UpdateWeightsResponse:
        return weights.UpdateWeightsResponse(replicas=[self.run(request.update, deadline)])

    def UploadTensors(self, requests: Iterator[UploadTensorsRequest], deadline: Deadline) -> UploadTensorsResponse:
        return upload.relay(requests, self.PutChunk, deadline)

    def PutChunk(self, request: PutChunkRequest, deadline: Deadline) -> PutChunkResponse:
        self._machine.require_workers()
        self._ranks.put_chunk(request, deadline)
        return PutChunkResponse()

    def DescribeWeights(
        self, request: weights.DescribeWeightsRequest, deadline: Deadline
    ) -> Iterator[weights.DescribeWeightsResponse]:
        if request.lora:
            return self._adapters.describe(request.lora, deadline)
        pages = describe_weights(self._machine, request, deadline)
        if request.digests:
            return pages
        # Every rank of a trainer may ask at once.
        return iter(self._listings.get(request.component, lambda: list(pages), deadline))

    def Rollback(self, request: weights.RollbackRequest, deadline: Deadline) -> weights.RollbackResponse:
        return weights.RollbackResponse(replicas=[self.run(update_of(request), deadline)])

    def AddLora(self, request: loras.AddLoraRequest, deadline: Deadline) -> loras.AddLoraResponse:
        return loras.AddLoraResponse(replicas=[self.run(update_of(request), deadline)])

    def RemoveLora(self, request: loras.RemoveLoraRequest, deadline: Deadline) -> loras.RemoveLoraResponse:
        self.control.remove_adapter(request, deadline)
        self._adapters.unload_now(deadline)
        return loras.RemoveLoraResponse(replicas=[self._loras()])

    def ListLoras(self, _request: loras.ListLorasRequest, _: Deadline) -> loras.ListLorasResponse:
        return loras.ListLorasResponse(replicas=[self._loras()])

    def GetStatus(self, request: engines.GetStatusRequest, _: Deadline) -> engines.GetStatusResponse:
        return engines.GetStatusResponse(replicas=[self.control.status(request.record)])

    def WatchStatus(self, _request: object, _: Deadline) -> Iterator[engines.WatchStatusResponse | None]:
        last = None
        while True:
            with self._machine.changed:
                if self._status_without_counts() == last:
                    self._machine.changed.wait(0.25)
                now, status = self._status_without_counts(), self.control.status()
            yield engines.WatchStatusResponse(replicas=[status]) if now != last else None
            last = now

    def Pause(self, request: engines.PauseRequest, deadline: Deadline) -> engines.PauseResponse:
        self.control.pause(request.in_flight, deadline)
        return engines.PauseResponse(replicas=[self.control.status()])

    def Resume(self, _request: engines.ResumeRequest, deadline: Deadline) -> engines.ResumeResponse:
        self.control.resume(deadline)
        return engines.ResumeResponse(replicas=[self.control.status()])

    def Sleep(self, request: engines.SleepRequest, deadline: Deadline) -> engines.SleepResponse:
        self.control.sleep(request, deadline)
        return engines.SleepResponse(replicas=[self.control.status()])

    def Wake(self, request: engines.WakeRequest, deadline: Deadline) -> engines.WakeResponse:
        self.control.wake(request.tags, deadline)
        return engines.WakeResponse(replicas=[self.control.status()])

    def CollectiveRpc(self, request: engines.CollectiveRpcRequest, deadline: Deadline) -> engines.CollectiveRpcResponse:
        return engines.CollectiveRpcResponse(results=self.control.call(request, deadline))

    def _loras(self) -> loras.ReplicaLoras:
        status = self.control.status()
        return loras.ReplicaLoras(header=status.header, loras=status.loras)

    def _status_without_counts(self) -> engines.ReplicaStatus:
        """The status without its request counts, which change too often to report each time."""
        status = self.control.status()
        status.running_requests = status.waiting_requests = 0
        return status


def update_of(request: loras.AddLoraRequest | weights.RollbackRequest) -> weights.Update:
    """The `Update` that an AddLora or a Rollback call stands for."""
    update = weights.Update(update_id=request.update_id, in_flight=request.in_flight)
    if request.HasField("grace_seconds"):
        update.grace_seconds = request.grace_seconds
    if isinstance(request, weights.RollbackRequest):
        update.previous = True
        if request.lora:
            update.lora.name = request.lora
    else:
        update.component, update.path = request.component, request.path
        update.rewind, update.keep_previous = request.rewind, request.keep_previous
        if request.HasField("version"):
            update.version = request.version
        update.lora.CopyFrom(
            weights.LoraTarget(name=request.name, peft_config=request.peft_config, adapter=request.adapter)
        )
    return update
