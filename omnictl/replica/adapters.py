"""Loads adapters into the engine, and unloads those that no name or request uses any more."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator

from omnictl import telemetry
from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, listing
from omnictl.internal.v1 import worker_pb2 as work
from omnictl.replica.attempt import Attempt
from omnictl.replica.machine import Machine
from omnictl.replica.ranks import raise_failures
from omnictl.v1 import weight_service_pb2 as pb

_log = logging.getLogger("omnictl")

# Pages stay under the 4 MiB that a stock gRPC client accepts.
_PAGE_TENSORS = 2048


class Adapters:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._state, self._ranks = machine, machine.state, machine.ranks

    def load(self, attempt: Attempt, deadline: Deadline) -> None:
        """Loads a staged adapter on every rank, under an id that no request uses yet."""
        load = work.Command(load_lora=work.LoadLora(key=attempt.key, id=attempt.adapter_id))
        outcomes = self._machine.on_engine("loading the adapter", lambda: self._ranks.run(load), deadline)
        raise_failures(outcomes)
        if unbound := set.intersection(*(set(outcome.unbound.modules) for outcome in outcomes)):
            raise Error(
                Reason.BAD_ADAPTER,
                f"the engine has no {listing(sorted(unbound))}; say with `component` which part the adapter is for",
            )

    def describe(self, name: str, deadline: Deadline) -> Iterator[pb.DescribeWeightsResponse]:
        """Lists an adapter's tensors, with their digests. One on which the ranks disagree is marked as corrupt."""

        def job() -> list[work.Outcome]:  # On the control thread, no name moves and nothing is unloaded meanwhile.
            adapter_id = self._state.adapters.ids.get(name)
            return [] if adapter_id is None else self._ranks.run(work.Command(describe_lora=adapter_id))

        self._machine.require_workers()
        outcomes = self._machine.on_engine("describing the adapter", job, deadline)
        raise_failures(outcomes)
        first = outcomes[0].described if outcomes else work.Described()
        for outcome in outcomes[1:]:
            for info, other in zip(first.weights, outcome.described.weights, strict=True):
                if info.digest != other.digest:
                    info.evidence = pb.EVIDENCE_CORRUPT
        yield pb.DescribeWeightsResponse(header=self._state.header, peft_config=first.peft_config)
        for start in range(0, len(first.weights), _PAGE_TENSORS):
            page = first.weights[start : start + _PAGE_TENSORS]
            yield pb.DescribeWeightsResponse(header=self._state.header, weights=page)

    def unload_retired(self) -> None:
        """Starts to unload the adapters that no name and no request uses.

        Earlier failures are tried again with them.
        """
        with self._machine.changed:
            state = self._state
            if not state.adapters.retired or "weights" in state.asleep or state.falling_asleep:
                return
            unused = state.adapters.retired - {ticket.adapter_id for ticket in self._machine.gate.running()}
            if not unused:
                return
            state.adapters.retired -= unused
            for adapter_id in sorted(unused | state.stuck.keys()):
                self._machine.later(functools.partial(self._unload, adapter_id))

    def unload_now(self, deadline: Deadline) -> None:
        """Like `unload_retired`, but waits, and raises if the engine fails to unload an adapter."""
        known = set(self._state.stuck)
        self.unload_retired()
        stuck = self._machine.on_engine("the removal", lambda: dict(self._state.stuck), deadline)
        if causes := [why for adapter_id, why in stuck.items() if adapter_id not in known]:
            raise Error(Reason.ENGINE_FAILED, f"the name is removed, but {causes[0]}")

    def _unload(self, adapter_id: int) -> None:
        """Runs on the control thread. An adapter that fails to unload is noted in `State.stuck`."""
        try:
            raise_failures(self._ranks.run(work.Command(unload_lora=adapter_id)))
        except Error as error:
            why = f"the engine could not unload an adapter, whose memory stays in use ({error}); read the engine's log"
            _log.error("%s", why)
            telemetry.record("failures", 1, self._state.header.replica, kind="unload", reason=error.reason.name)
            with self._machine.changing() as state:
                state.stuck[adapter_id] = why
        else:
            with self._machine.changing() as state:
                state.stuck.pop(adapter_id, None)
