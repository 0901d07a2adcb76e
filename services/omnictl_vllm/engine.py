"""Controls a vLLM engine through calls to its engine cores. `AsyncLLM` and `LLM` differ in how a call gets there."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from omnictl.shim import Engine, Replica, Settings, Ticket
from omnictl.shim.errors import Error, Reason
from omnictl.shim.replies import values_of
from omnictl_vllm import compat, limits
from omnictl_vllm.admission import Admission
from omnictl_vllm.compat import EngineCoreRequest, resolve_obj_by_qualname
from omnictl_vllm.extension import WorkerExtension
from omnictl_vllm.waiting import resume_unattended


class VllmEngine(Engine):
    """What `AsyncLLM` and `LLM` share.

    `front` is the `AsyncLLM` or the `LLMEngine`, and `cores` is how many data-parallel engines it drives.
    """

    name = "vllm"

    def __init__(self, front: Any, cores: int) -> None:
        config = front.vllm_config
        _check(config)
        self.admission = Admission(front)
        self.version = compat.VLLM.installed()
        self.model = config.model_config.model
        self.workers = cores * config.parallel_config.world_size
        if config.model_config.enable_sleep_mode:
            self.sleep_tags, self.no_sleep = ("weights", "kv_cache"), ""
        else:
            self.no_sleep = "start vLLM with --enable-sleep-mode to let it sleep"
        self.no_lora = "" if config.lora_config else "start vLLM with --enable-lora to give it adapters"
        self._front = front
        # Other processes compute these caches' keys too, and they do not know our salt.
        self._shares_caches = any((config.kv_transfer_config, config.kv_events_config, config.ec_transfer_config))
        # Idle data-parallel ranks still step together, so one could wait in a collective while another writes.
        self._always_pauses = self._shares_caches or config.parallel_config.data_parallel_size > 1
        self._started = self._paused = False
        self._asleep: set[str] = set()
        self._level = 1

    @abc.abstractmethod
    def serve(self, settings: Settings) -> Replica:
        """Starts the replica, and puts its gate before the engine."""

    @abc.abstractmethod
    def call(self, method: str, *args: object) -> list[Any]:
        """Calls a method of each `EngineCore` and waits for the results."""

    @abc.abstractmethod
    def post(self, method: str, *args: object) -> None:
        """Like `call`, for a method that cannot fail. It does not wait, but later calls and requests come after it."""

    def run(self, command: bytes) -> Sequence[bytes]:
        # The first command reads the weights, and a sleeping engine would die of that.
        if not self._started and self.sleep_tags and any(self.call("is_sleeping")):
            raise Error(Reason.WRONG_STATE, "the engine is asleep or paused; wake and resume it before you attach")
        self._started = True
        return self._on_workers("execute", command)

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
            self.admission.retire_caches()

    def label(self, version: int) -> None:
        self.post("set_weight_version", self.admission.own.shown(version))

    def adapters_changed(self, ids: Mapping[str, int]) -> None:
        self.admission.names.update(ids)

    def sleep(self, level: int, tags: Sequence[str]) -> None:
        # vLLM can free everything, or the KV cache of an engine that is wholly awake. Any other sleep is made of those
        # two and a wake.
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
        if "weights" in tags and not self.no_lora:
            self._on_workers("woke")

    def close(self) -> None:
        self.admission.replica = None
        if self._asleep:
            self._paused = False  # vLLM's own `wake_up` resumes the scheduler.
        elif self._paused:
            resume_unattended(self.resume)

    def _adapter_named(self, prompt: Any, lora_request: Any, replica: Replica | None) -> str | None:
        """The name of the adapter that the gate must resolve for this request, if any."""
        named = prompt.lora_request if isinstance(prompt, EngineCoreRequest) else lora_request
        return self.admission.adapter_in(named, replica)

    def _resolve(self, prompt: Any, lora_request: Any, ticket: Ticket) -> Any:
        """The `lora_request` to pass on to vLLM. If the prompt is a whole request, it is also set there."""
        if ticket.adapter_id is not None:
            lora_request = self.admission.resolved(ticket.adapter, ticket.adapter_id)
            if isinstance(prompt, EngineCoreRequest):
                prompt.lora_request = lora_request
        return lora_request

    def _on_workers(self, action: str, *args: object) -> list[Any]:
        cores = self.call("collective_rpc", "omnictl_call", None, (action, *args))
        return values_of(reply for ranks in cores for reply in ranks)


def _check(config: Any) -> None:
    parallel = config.parallel_config
    extension = parallel.worker_extension_cls
    if not extension or not issubclass(resolve_obj_by_qualname(extension), WorkerExtension):
        raise Error(
            Reason.INVALID_ARGUMENT,
            'build the engine with worker_extension_cls="omnictl_vllm.WorkerExtension", '
            "or add that class to the bases of your own extension",
        )
    if parallel.world_size > 1 and parallel.distributed_executor_backend == "external_launcher":
        raise Error(
            Reason.UNIMPLEMENTED,
            "every request must pass one gate, and external_launcher gives each rank a front end; use mp or ray",
        )
    limits.check_config(config)
