"""Controls an `AsyncOmni` on its orchestrator's event loop, which has its own thread, so the caller's may block."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from omnictl.shim import Engine, Replica, Settings
from omnictl.shim.errors import Error, Reason
from omnictl.shim.replies import values_of
from omnictl_vllm.omni import compat
from omnictl_vllm.omni.requests import Requests
from omnictl_vllm.omni.stage_info import StageInfo
from omnictl_vllm.waiting import on_loop, resume_unattended


class OmniEngine(Engine):
    name = "vllm-omni"

    def __init__(self, omni: Any) -> None:
        self._omni = omni
        self._requests = Requests(omni)
        self._admission = self._requests.admission
        self._paused = False
        self._asleep: set[str] = set()
        self._loop = compat.orchestrator_loop(omni)
        self.version = compat.OMNI.installed()
        self.model = omni.model
        stages = [self._join(stage) for stage in range(omni.num_stages)]
        self.workers = sum(map(len, stages))
        infos = [ranks[0] for ranks in stages]
        self._components = {component for info in infos for component in info.components}
        self._trainable = {component for info in infos for component in info.trainable}
        self._kept: list[str] = []
        self._diffusion = [stage for stage, info in enumerate(infos) if info.diffusion and info.pauses]
        self._autoregressive = [stage for stage, info in enumerate(infos) if not info.diffusion]
        if not all(info.pauses for info in infos):
            self.in_flight = ("drain", "abort")
        if all(info.sleeps for info in infos):
            self.sleep_tags = ("weights", "kv_cache") if self._autoregressive else ("weights",)
            self.no_sleep = ""
        else:
            self.no_sleep = "start every stage of vLLM-Omni with --enable-sleep-mode to let it sleep"
        self.no_lora = infos[0].no_lora if all(info.no_lora for info in infos) else ""

    def serve(self, settings: Settings) -> Replica:
        replica = self._admission.open(self, settings)
        self._requests.install()
        return replica

    def run(self, command: bytes) -> Sequence[bytes]:
        return list(self._on_workers("execute", command).values())

    def pause(self, keep: bool) -> None:
        # Not `pause_generation`: its "wait" is no drain, and it also holds requests that the gate has admitted.
        self._paused = True
        self._call("pause_scheduler", self._autoregressive, mode="keep", clear_cache=False)
        self._call("pause_scheduler", self._diffusion, mode="keep")

    def resume(self) -> None:
        self._call("resume_scheduler", self._autoregressive + self._diffusion)
        self._paused = False

    def clear_caches(self) -> None:
        self._admission.retire_caches()  # Diffusion workers clear their own.

    def adapters_changed(self, ids: Mapping[str, int]) -> None:
        self._admission.names.update(ids)

    def keep_through_sleep(self, written: Collection[str]) -> Collection[str]:
        # Of several models that could be in training, only updates tell which are.
        trained = self._trainable if len(self._trainable) == 1 else self._trainable.intersection(written)
        self._kept = sorted(self._components - trained)
        return self._kept

    def sleep(self, level: int, tags: Sequence[str]) -> None:
        # Not `AsyncOmni.sleep`, which cannot be woken from level 2, and whose failure kills Ray's actors.
        self._admission.retire_caches()
        self._asleep |= set(tags)
        self._on_workers("sleep", level, list(tags), self._kept)

    def wake(self, tags: Sequence[str]) -> None:
        self._on_workers("wake", list(tags))
        self._asleep -= set(tags)

    def close(self) -> None:
        self._admission.replica = None
        if self._paused and not self._asleep:
            resume_unattended(self.resume)

    def _join(self, stage: int) -> list[StageInfo]:
        """Numbers a stage's workers, since each of its replicas counts from 0 and a diffusion worker knows no other."""
        try:
            workers = self._on_workers("identify", stage=stage)
        except Error as error:
            if compat.METHOD not in error.message:  # Omni reports a missing method only as text.
                raise
            raise Error(
                Reason.ENGINE_FAILED,
                f"stage {stage} has not loaded omnictl's plugin: install omnictl where its workers run, add omnictl to "
                f"VLLM_PLUGINS if that is set, and use vLLM-Omni {compat.OMNI.versions}",
            ) from error
        ranks = dict(zip(workers, itertools.count()))
        joined = self._on_workers("join", stage, ranks, str(self.model), stage=stage)
        return [StageInfo(*fields) for fields in joined.values()]

    def _on_workers(self, action: str, *args: object, stage: int | None = None) -> dict[str, Any]:
        """The value from each worker that answered, by its key."""
        values: dict[str, Any] = {}
        stages = range(self._omni.num_stages) if stage is None else [stage]
        for number, replies in self._call(compat.METHOD, stages, action, *args):
            values.update(zip(replies, values_of(replies.values(), f"stage {number}"), strict=True))
        return values

    def _call(self, method: str, stages: Sequence[int], *args: object, **kwargs: object) -> list[tuple[int, Any]]:
        """Calls all replicas of `stages` at once, and returns each rank's result with its stage.

        Omni's own `collective_rpc` goes to one after the other, and a streamed update moves only if all take part.
        """
        pools = self._omni.engine.stage_pools
        targets = [(stage, replica) for stage in stages for replica in pools[stage].live_replica_ids()]
        if stopped := set(stages) - {stage for stage, _ in targets}:
            raise Error(Reason.WORKER_LOST, f"stage {min(stopped)} has stopped; see vLLM-Omni's log")

        async def call_all() -> list[Any]:
            calls = (pools[stage].collective_rpc(replica, method, None, args, kwargs) for stage, replica in targets)
            return await asyncio.gather(*calls, return_exceptions=True)

        results = on_loop(self._loop, call_all, lambda: not self._omni.engine.is_alive())
        found = [(stage, reply) for (stage, _), ranks in zip(targets, results, strict=True) for reply in _flat(ranks)]
        for stage, result in found:
            if why := _failure(result):
                raise Error(Reason.ENGINE_FAILED, f"stage {stage} failed in {method}: {why}")
        return found


def _flat(result: Any) -> list[Any]:
    return [leaf for part in result for leaf in _flat(part)] if isinstance(result, list) else [result]


def _failure(result: Any) -> object:
    """What went wrong, if `result` is a failure. Omni returns most failures as values."""
    if isinstance(result, dict) and {"error", "todo", "supported"} & set(result):
        return result.get("reason") or result.get("error") or result
    return repr(result) if isinstance(result, BaseException) else None
