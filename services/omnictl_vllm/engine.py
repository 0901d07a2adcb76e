"""Controls a vLLM engine through calls to its engine cores. `AsyncLLM` and `LLM` differ in how a call gets there."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import vllm
from vllm.utils.import_utils import resolve_obj_by_qualname

from omnictl.errors import Error, Reason
from omnictl.shim import Engine, Replica, Settings
from omnictl_vllm.admission import Names, Refused, Salt
from omnictl_vllm.extension import WorkerExtension

#: vLLM's own calls, on its front end or its workers, that would change the engine behind the replica's back.
_INSTEAD = {
    **dict.fromkeys(("sleep", "release_kv_cache_memory", "discard"), "sleep"),
    "wake_up": "wake",
    "pause_generation": "pause",
    "resume_generation": "resume",
    **dict.fromkeys(("reload_weights", "reset_weights", "update_weights", "finish_weight_update"), "update_weights"),
    **dict.fromkeys(("start_weight_update", "start_draft_weight_update"), "update_weights"),
    **dict.fromkeys(("update_weight_version", "set_weight_version"), "update_weights"),
}
BYPASSES = frozenset(_INSTEAD)


class VllmEngine(Engine):
    """`front` is the `AsyncLLM` or the `LLMEngine`, and `cores` is how many data-parallel engines it drives."""

    name = "vllm"

    def __init__(self, front: Any, cores: int) -> None:
        config = front.vllm_config
        _check(config)
        if "add_request" in vars(front) and getattr(front.add_request.__self__, "replica", None):
            address = front.add_request.__self__.replica.address
            raise Error(Reason.WRONG_STATE, f"omnictl is already attached to this engine, at {address}")
        self.version, self.model = vllm.__version__, config.model_config.model
        self.workers = cores * config.parallel_config.world_size
        if config.model_config.enable_sleep_mode:
            self.sleep_tags, self.no_sleep = ("weights", "kv_cache"), ""
        else:
            self.no_sleep = "start vLLM with --enable-sleep-mode to let it sleep"
        self.no_lora = "" if config.lora_config else "start vLLM with --enable-lora to give it adapters"
        #: None before `serve` and after `close`, when requests go straight to vLLM.
        self.replica: Replica | None = None
        self.names, self.salt = Names(), Salt()
        self._front = front
        # Other processes compute these caches' keys too, and they do not know our salt.
        self._shares_caches = any((config.kv_transfer_config, config.kv_events_config, config.ec_transfer_config))
        # Idle data-parallel ranks still step together, so one could wait in a collective while another writes.
        self._always_pauses = self._shares_caches or config.parallel_config.data_parallel_size > 1
        self._paused = False
        self._asleep: set[str] = set()
        self._level = 1

    @abc.abstractmethod
    def serve(self, settings: Settings) -> Replica:
        """Starts the replica, and puts its gate before the engine."""

    @abc.abstractmethod
    def call(self, method: str, *args: object) -> list[Any]:
        """Calls a method of each `EngineCore` and waits for the results."""

    def run(self, command: bytes) -> Sequence[bytes]:
        return self._on_workers("omnictl_execute", command)

    def pause(self, keep: bool) -> None:
        # Behind a closed gate an idle engine stays idle, so it needs no call. vLLM's "wait" is no drain, and its
        # `pause_generation` adds a sleep of 20 ms.
        if keep or self._always_pauses or self._front.output_processor.has_unfinished_requests():
            self.call("pause_scheduler", "keep", False)
            self._paused = True

    def resume(self) -> None:
        if self._paused:
            self.call("resume_scheduler")
            self._paused = False

    def clear_caches(self) -> None:
        if self._shares_caches:
            # Running requests are preempted, and computed again.
            if not all(self.call("reset_prefix_cache", True, True)):
                raise Error(Reason.ENGINE_FAILED, "vLLM's KV connector could not drop what the old weights computed")
            self.call("reset_encoder_cache")
        else:
            self.salt.change()

    def label(self, version: int) -> None:
        self.call("set_weight_version", str(version))

    def adapters_changed(self, ids: Mapping[str, int]) -> None:
        self.names.remember(ids)

    def sleep(self, level: int, tags: Sequence[str]) -> None:
        # vLLM frees everything, or the KV cache of an engine that is wholly awake. The rest is made of those.
        wanted = self._asleep | set(tags)
        if "weights" in self._asleep:
            self.wake(["weights"])
        elif "weights" in wanted:
            self._level = level
        # Both calls reset the engine's multimodal cache, which the front end's mirrors.
        self._front.renderer.clear_mm_cache()
        self._paused = True
        if "weights" in wanted:
            self.call("sleep", self._level, "abort")
            self._asleep = set(self.sleep_tags)
            if "kv_cache" not in wanted:
                self.wake(["kv_cache"])
        else:
            self.call("pause_scheduler", "abort", False)
            self.call("release_kv_cache_memory")
            self._asleep = wanted

    def wake(self, tags: Sequence[str]) -> None:
        # The last tag also resumes the scheduler, which has nothing to run while the gate is closed.
        self.call("wake_up", list(tags))
        self._asleep -= set(tags)
        if "weights" in tags:
            self._on_workers("omnictl_woke")

    def close(self) -> None:
        # The salt stays, or requests would meet what was cached before the first update.
        self.replica = None

    def guard(self, method: object) -> None:
        """Refuses a call of vLLM's own that the replica would not know of."""
        if self.replica is not None and method in BYPASSES:
            raise Refused(
                Reason.USE_REPLICA,
                f"omnictl controls this engine, so vLLM's own {method} is switched off; "
                f"call {_INSTEAD[str(method)]} on the replica at {self.replica.address}",
            )

    def _on_workers(self, method: str, *args: object) -> list[bytes]:
        results = [result for ranks in self.call("collective_rpc", method, None, args) for result in ranks]
        for result in results:
            if isinstance(result, str):
                raise Error(Reason.ENGINE_FAILED, f"a vLLM worker failed: {result}")
        return results


def _check(config: Any) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    extension = parallel.worker_extension_cls
    if not extension or not issubclass(resolve_obj_by_qualname(extension), WorkerExtension):
        raise Error(
            Reason.INVALID_ARGUMENT,
            'build the engine with worker_extension_cls="omnictl_vllm.WorkerExtension", '
            "or add that class to the bases of your own extension",
        )
    obstacles = {
        "--enable-eplb, which moves experts away from where the loader puts them": parallel.enable_eplb,
        "--enable-elastic-ep, which changes the set of workers": parallel.enable_elastic_ep,
        "weight offloading, which vLLM's reload does not support": offload.uva.cpu_offload_gb
        or offload.prefetch.offload_group_size,
        "the external_launcher executor, where each rank has a front end of its own": parallel.world_size > 1
        and parallel.distributed_executor_backend == "external_launcher",
    }
    for obstacle, present in obstacles.items():
        if present:
            raise Error(Reason.UNIMPLEMENTED, f"omnictl cannot update vLLM with {obstacle}")
