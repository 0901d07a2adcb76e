"""Refuses an update that is ill-formed, or that this engine cannot take, before it gets the lease."""

from __future__ import annotations

from collections.abc import Set

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, listing
from omnictl.replica.machine import Machine
from omnictl.v1.lora_service_pb2 import AddLoraRequest
from omnictl.v1.weight_service_pb2 import LoraTarget, RollbackRequest, Update

_OPTION_TYPES = {"flag": bool, "number": int, "text": str}
_LONGEST_ID = 256
_LAST_VERSION = 2**63 - 2


def update_of(request: AddLoraRequest | RollbackRequest) -> Update:
    """These two calls are updates under another name."""
    update = Update(update_id=request.update_id, in_flight=request.in_flight)
    if request.HasField("grace_seconds"):
        update.grace_seconds = request.grace_seconds
    if isinstance(request, RollbackRequest):
        update.previous = True
    else:
        update.component, update.path = request.component, request.path
        update.lora.CopyFrom(LoraTarget(name=request.name, peft_config=request.peft_config, adapter=request.adapter))
    return update


def check_component(component: str, needed: Set[str]) -> None:
    prefix = manifests.prefix(component)
    if component and not any(name.startswith(prefix) for name in needed):
        parts = listing(sorted({name.partition(".")[0] for name in needed}))
        raise Error(Reason.UNKNOWN_COMPONENT, f"the engine has no component {component!r}; it has {parts}")


def check_ids(*ids: str) -> None:
    """A replica remembers these."""
    if max(map(len, ids)) > _LONGEST_ID:
        raise Error(Reason.LIMIT_EXCEEDED, f"ids and adapter names have at most {_LONGEST_ID} characters")


def check_update(update: Update, machine: Machine, reads_files: bool) -> None:
    engine, source = machine.engine, update.WhichOneof("source")
    if source is None or not getattr(update, source):
        raise Error(
            Reason.INVALID_ARGUMENT, "the update has no source; set `path` to a checkpoint on the engine's disk"
        )
    if source == "path" and not reads_files:
        raise Error(Reason.PATH_NOT_ALLOWED, "it is open to other hosts, so it reads no files; start it with --root")
    if source == "transfer" and machine.state.header.incarnation not in update.transfer.incarnations:
        raise manifests.unknown_fingerprint()
    check_ids(update.update_id, update.lora.name, update.transfer.transfer_id)
    if not 0 <= update.version <= _LAST_VERSION:
        raise Error(Reason.INVALID_ARGUMENT, f"version {update.version} is not between 0 and {_LAST_VERSION}")
    if not update.grace_seconds >= 0:
        raise Error(Reason.INVALID_ARGUMENT, f"grace is a number of seconds, not {update.grace_seconds}")
    machine.mode(update.in_flight)
    check_component(update.component, machine.state.needed)
    for option in update.engine_options:
        if engine.options.get(option.name, "") is not _OPTION_TYPES.get(option.WhichOneof("value") or ""):
            known = listing(f"{name} ({kind.__name__})" for name, kind in engine.options.items()) or "none"
            raise Error(Reason.INVALID_ARGUMENT, f"no engine option {option.name!r} of that type; it has {known}")
    if update.HasField("lora"):
        if engine.no_lora:
            raise Error(Reason.UNIMPLEMENTED, engine.no_lora)
        if not update.lora.name or update.lora.name == engine.model:
            raise Error(Reason.INVALID_ARGUMENT, "an adapter needs a name, other than the model's")
        if source == "previous" or update.keep_previous or update.transfer.manifest_fingerprint:
            raise Error(Reason.INVALID_ARGUMENT, "an adapter comes from a path or a transfer, and keeps no previous")
