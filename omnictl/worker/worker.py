"""One rank. Its server takes tensors in the background; `execute` is the only place that touches the model."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pkgutil
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence

import torch

from omnictl import telemetry, values
from omnictl.credentials import Tls
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, as_error, to_failure
from omnictl.internal.v1 import worker_pb2 as pb
from omnictl.plan.infinite import find_infinite
from omnictl.plan.parameters import Parameters
from omnictl.plan.plan import Plan, RankManifest
from omnictl.rpc import stubs
from omnictl.rpc.channel import Channel
from omnictl.shim.model import Model
from omnictl.tensors.inspect import digestible, digests_of
from omnictl.transport import cuda
from omnictl.v1.engine_service_pb2 import CollectiveRpcRequest, WorkerStatus
from omnictl.v1.types_pb2 import Header, RankId
from omnictl.worker.adapters import LoadedAdapter
from omnictl.worker.describe import SentDigests
from omnictl.worker.peer_offer import PeerOffer
from omnictl.worker.previous import Previous
from omnictl.worker.server import WorkerServer
from omnictl.worker.source import PulledSource
from omnictl.worker.staged import Staged
from omnictl.worker.write import Write

_log = logging.getLogger("omnictl")
_JOIN_SECONDS = 60
_REASONS = {"write": Reason.WRITE_FAILED, "load_lora": Reason.BAD_ADAPTER}


class Worker:
    """omnictl's part of one rank of an engine."""

    def __init__(
        self, models: Mapping[str, Model | Sequence[Model]], *, stage: int = 0, rank: int = 0, methods_of: object = None
    ) -> None:
        """`models` has this rank's models by component, "" for a whole model. A target comes before its drafts.

        The methods that users list for collective RPC are looked up on `methods_of`.
        """
        self._models = [
            (component, model)
            for component, held in models.items()
            for model in ([held] if isinstance(held, Model) else held)
        ]
        self._rank = RankId(stage=stage, rank=rank)
        self._methods_of = methods_of
        self._methods: dict[str, Callable[..., object]] = {}
        self._server: WorkerServer | None = None
        #: The catalogs that models without one have taken from an update.
        self._learnt: dict[Model, Mapping[str, torch.Tensor]] = {}
        self._sent_digests = SentDigests()
        self._adapters: dict[int, LoadedAdapter] = {}
        #: The weights that a write has replaced and kept, with that write's key.
        self._previous: tuple[int, Previous, SentDigests] | None = None
        #: The update that an undo returns to.
        self._earlier_id = ""

    def execute(self, command: bytes) -> bytes:
        """Runs a replica's command, on the engine's own thread. It never raises: that could take the engine down."""
        outcome, kind = pb.Outcome(rank=self._rank), ""
        try:
            parsed = pb.Command.FromString(command)
            outcome.command, kind = parsed.id, parsed.WhichOneof("kind") or ""
            telemetry.adopt(parsed.start.telemetry)
            place = {"stage": self._rank.stage, "rank": self._rank.rank}
            device = self._server.plan.live.on_device() if self._server else contextlib.nullcontext()
            with torch.no_grad(), device, telemetry.served(f"rank.{kind}", parsed.traceparent, **place):
                self._run(kind, parsed, outcome)
        except Exception as exception:
            if not isinstance(exception, Error):
                _log.exception("omnictl's %s failed", kind)
            outcome.failure.CopyFrom(to_failure(as_error(exception, _REASONS.get(kind, Reason.ENGINE_FAILED))))
        if self._server:
            self._server.publish(outcome)
        return outcome.SerializeToString()

    def close(self) -> None:
        """Ends the worker's server. A replica that closes does this too."""
        if self._server:
            self._server.close()

    def _run(self, kind: str, command: pb.Command, outcome: pb.Outcome) -> None:
        server = self._server
        if kind == "start":
            self._start(command.start)
        elif server is None:
            raise Error(Reason.ENGINE_FAILED, "this worker was replaced after omnictl started; restart the engine")
        elif kind == "plan":
            self._plan(server, command.plan, outcome)
        elif kind == "write":
            self._earlier_id = server.header.update_id
            with contextlib.ExitStack() as stack:
                for _, model in self._models:
                    stack.enter_context(model.around_write())
                staged = stack.enter_context(server.using(command.write.key))
                self._write(server, staged, command.write, outcome.written)
            server.header.version = command.write.version
            server.header.update_id = staged.update.update_id
        elif kind == "undo":
            if self._previous and self._previous[0] == command.undo.key:  # or else this rank had changed nothing
                self._restore(command.undo.version)
            server.header.version = command.undo.version
            server.header.update_id = self._earlier_id
        elif kind == "adopt":
            self._adopt(server, command.adopt)
        elif kind == "fingerprint":
            held = Parameters([model.module for _, model in self._models]).tensors
            outcome.written.digests = digests_of([tensor.data for tensor in held if digestible(tensor)]).tobytes()
        elif kind == "load_lora":
            with server.using(command.load_lora.key) as staged:
                if staged.adapter:
                    outcome.unbound.modules.extend(staged.adapter.load(command.load_lora.id, server.plan))
                    self._adapters[command.load_lora.id] = LoadedAdapter(
                        staged.adapter.received, staged.adapter.packed.on_host
                    )
        elif kind == "describe_lora":
            outcome.described.CopyFrom(self._adapters[command.describe_lora].received.describe())
        elif kind == "unload_lora":
            self._adapters.pop(command.unload_lora, None)
            for _, model in self._models:
                model.remove_adapter(command.unload_lora)
        elif kind == "describe":
            described = self._sent_digests.describe(self._follow(server), command.describe.component, self._rank)
            outcome.described.CopyFrom(described)
        elif kind == "offer":
            server.offers.open(command.offer.id, self._offer(server, command.offer.adapter_id))
        elif kind == "withdraw":
            server.offers.withdraw(command.withdraw)
        elif kind == "call" and values.addresses(command.call, self._rank):
            outcome.value.CopyFrom(values.invoke(self._method(command.call), command.call))

    def _start(self, start: pb.Start) -> None:
        join = pb.JoinRequest(secret=start.secret, worker=WorkerStatus(rank=self._rank))
        replica = Channel(start.replica, start.token, tls=Tls(*start.tls) if start.tls else None)
        try:
            if self._server:
                self._server.close()
            self._methods = self._find_methods(start.methods)
            self._learnt = {}
            self._sent_digests = SentDigests()
            self._previous = None
            plan = Plan(self._models, self._learnt)
            with plan.live.on_device():
                self._server = WorkerServer(plan, self._status(plan.device), start)
                join.infinite.extend(find_infinite(plan))
            join.worker.CopyFrom(self._server.status)
            join.needed.extend(plan.needed())
        except Exception as exception:
            join.failure.CopyFrom(to_failure(as_error(exception, Reason.ENGINE_FAILED)))
            raise
        finally:
            try:
                replica.call(stubs.Join, join, _JOIN_SECONDS)
            finally:
                replica.close()

    def _status(self, device: torch.device) -> WorkerStatus:
        return WorkerStatus(
            rank=self._rank,
            incarnation=secrets.token_hex(8),
            alive=True,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=str(device),
            gpu_uuid=cuda.gpu_uuid(device),
            components=list(dict.fromkeys(component for component, _ in self._models if component)),
            methods=list(self._methods),
        )

    def _follow(self, server: WorkerServer) -> Plan:
        """The plan, made anew if the model has changed in more than its addresses."""
        if not server.plan.live.follow():
            server.plan = Plan(self._models, self._learnt)
        return server.plan

    def _plan(self, server: WorkerServer, command: pb.PlanManifest, outcome: pb.Outcome) -> None:
        plan = self._follow(server)
        if command.beginning:
            outcome.manifest.CopyFrom(RankManifest(plan, command.component, command.tensors).reading())
        elif not command.key:
            manifest = plan.plan_manifest(command.tensors, command.component, command.fingerprint)
            outcome.manifest.CopyFrom(manifest.message())
            outcome.manifest.patchable.extend(manifest.patchable())
        else:
            staged = server.staged(command.key)
            if isinstance(staged.source, PulledSource):
                staged.manifest = plan.plan_manifest(staged.source.specs, command.component)
                outcome.manifest.CopyFrom(staged.manifest.message())
                outcome.manifest.tensors.extend(staged.source.specs)

    def _write(self, server: WorkerServer, staged: Staged, command: pb.Write, written: pb.Written) -> None:
        if staged.update.previous:
            written.touched = True
            return self._restore(command.version)
        self._previous = None
        plan = self._follow(server)
        manifest = staged.manifest
        if manifest is None:
            manifest = RankManifest(plan, staged.update.component)
        elif manifest.plan is not plan:
            manifest = plan.plan_manifest(manifest.specs, manifest.component)
        write = Write(staged, manifest, written)
        with contextlib.ExitStack() as stack:
            if staged.reload_all:
                stack.enter_context(plan.without_replay())
            if staged.update.keep_previous:
                previous = Previous(plan, manifest if write.closed and not staged.streamed else None)
                self._previous = staged.key, previous, self._sent_digests.copy()
                stack.callback(previous.trim)
            digests = write.run(Deadline(command.seconds))
            written.touched = True
            for _, model in self._models:
                model.finish(command.version, staged.options)
        manifest = write.manifest
        if write.dtypes:
            self._sent_digests.record(manifest, digests, write.dtypes)
        learnt = {} if all(model.catalogued for model in plan.models) else plan.learn(manifest)
        self._learnt |= learnt
        written.changed = bool(learnt) or manifest is not staged.manifest
        if written.changed:
            written.manifest.CopyFrom(manifest.message())
        if not write.closed:
            written.manifest.tensors.extend(manifest.specs)
        if learnt:
            written.manifest.needed.extend(plan.needed())

    def _offer(self, server: WorkerServer, adapter_id: int) -> PeerOffer:
        if adapter_id:
            return PeerOffer.of_adapter(self._adapters[adapter_id])
        return PeerOffer.of_weights(self._follow(server), self._sent_digests)

    def _adopt(self, server: WorkerServer, header: Header) -> None:
        """Ends a write that the engine has made itself, after which nothing that was known of the values holds."""
        self._sent_digests = SentDigests()
        self._previous = None
        with contextlib.ExitStack() as stack:
            for _, model in self._models:
                stack.enter_context(model.around_write())
            self._follow(server)
            for _, model in self._models:
                model.finish(header.version, {})
        server.header.version = header.version
        server.header.update_id = header.update_id

    def _restore(self, version: int) -> None:
        if self._previous is None:
            raise Error(Reason.WRONG_STATE, "this worker has kept no weights")
        (_, previous, self._sent_digests), self._previous = self._previous, None
        previous.restore()
        for _, model in self._models:
            model.finish(version, {})

    def _find_methods(self, listed: Sequence[str]) -> dict[str, Callable[..., object]]:
        methods: dict[str, Callable[..., object]] = {}
        for entry in listed:
            if ":" in entry:
                try:
                    function = pkgutil.resolve_name(entry)
                except (ImportError, AttributeError, ValueError) as cause:
                    raise Error(Reason.INVALID_ARGUMENT, f"method {entry!r} cannot be imported: {cause}") from None
                methods[entry.rpartition(":")[2]] = functools.partial(function, self._methods_of)
            elif callable(method := getattr(self._methods_of, entry, None)):
                methods[entry] = method
            else:  # another stage's workers may have it
                _log.warning("omnictl: %s has no method %r", type(self._methods_of).__name__, entry)
        return methods

    def _method(self, call: CollectiveRpcRequest) -> Callable[..., object]:
        if call.method not in self._methods:
            raise Error(Reason.UNKNOWN_METHOD, f"this worker has no {call.method!r}; choose others with `stages`")
        return self._methods[call.method]
