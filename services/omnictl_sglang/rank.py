"""What each scheduler does with the front end's messages, on its own thread, between two steps."""

from __future__ import annotations

import base64
import functools
from collections.abc import Callable
from typing import Any

import torch

from omnictl.shim import Worker
from omnictl.shim.errors import Error, Reason
from omnictl.shim.replies import reply_of, values_of
from omnictl_sglang import compat
from omnictl_sglang.adapters import lora_id
from omnictl_sglang.compat import AbortReq, ContinueGenerationReqInput, PauseGenerationReqInput, get_parallel
from omnictl_sglang.drafts import components
from omnictl_sglang.memory import Memory
from omnictl_sglang.model import RunnerModel, clear_embedding_cache


def answer(scheduler: Any, action: str, **arguments: Any) -> str:
    """Runs a method of `Rank`, and raises if it failed on any rank."""
    if not hasattr(scheduler, "omnictl_rank"):
        scheduler.omnictl_rank = Rank(scheduler)
    # The watchdog ends an engine that has a batch and takes no step for five minutes. The next step sets this again.
    scheduler.cur_batch_for_debug = None
    if action == "run":  # Each worker reports to the replica itself, so a stuck rank does not hide the others.
        return scheduler.omnictl_rank.run(**arguments)

    reply = reply_of(compat.place().rank, functools.partial(getattr(scheduler.omnictl_rank, action), **arguments))
    replies, group = [reply], get_parallel().tp_group
    if group.world_size > 1:
        failed = torch.tensor(int(bool(reply[0])))
        torch.distributed.all_reduce(failed, group=group.cpu_group)
        if failed:
            replies = group.all_gather_object(reply)
    values_of(replies)
    return ""


class ScheduledModel(RunnerModel):
    """A model that puts off capturing graphs until the wake, since none can be captured while the KV cache sleeps."""

    def __init__(self, runner: Any, when_awake: Callable[[Callable[[], None]], None]) -> None:
        super().__init__(runner)
        self._when_awake = when_awake

    def recapture(self) -> None:
        self._when_awake(super().recapture)


class Rank:
    """One scheduler's side of the shim. The front end calls the public methods by name."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        runners = compat.runners(scheduler)
        self._memory = Memory(scheduler.weight_updater, [runner.model for runner in runners])
        self._models = [ScheduledModel(runner, self._memory.when_awake) for runner in runners]
        target, *drafts = self._models
        self._worker = Worker(components(target, drafts), rank=compat.place().rank, methods_of=scheduler)
        self._epoch = 0
        compat.before_queueing(scheduler, self._salt)
        compat.while_paused(scheduler, self._idle)
        # SGLang queues copies of the model's buffers and then unmaps them. On a busy GPU, the copies would fault.
        compat.before_unmapping(scheduler, self._synchronise)
        compat.rest_when_idle(scheduler)

    def join(self) -> None:
        """Drops an earlier replica's adapters and caches.

        A new one reuses adapter ids, and those key the radix cache.
        """
        scheduler, adapters = self._scheduler, self._models[0].adapters
        if scheduler.weight_updater.offload_tags:
            raise Error(Reason.WRONG_STATE, "the engine is asleep; call resume_memory_occupation before you attach")
        if adapters:
            queued = [*scheduler.waiting_queue, *scheduler.grammar_manager.grammar_queue, scheduler.chunked_req]
            requests = [*scheduler.collect_inflight_reqs(), *queued]
            used = {request.lora_id for request in requests if request and not request.finished()}
            if used.intersection(map(lora_id, adapters.held())):
                raise Error(Reason.BUSY, "requests still use an earlier replica's adapters; let them end first")
            for adapter_id in adapters.held():
                adapters.remove(adapter_id)
        self.clear_caches()

    def run(self, command: str) -> str:
        self._synchronise()
        self._look_for_copies()
        result = self._worker.execute(base64.b64decode(command))
        self._synchronise()
        return base64.b64encode(result).decode()

    def pause(self) -> None:
        self._scheduler.pause_generation(PauseGenerationReqInput(mode="in_place"))

    def retract(self) -> None:
        self._scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))

    def resume(self) -> None:
        self._scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))

    def clear_caches(self) -> None:
        """Flushes the radix cache, or else changes the key under which new requests use it.

        A flush is impossible while requests run, and they go on to add their old KV to the radix tree.
        """
        if not (self._scheduler.is_fully_idle() and self._scheduler.flush_cache(empty_cache=False)):
            self._epoch += 1
        clear_embedding_cache()

    def label(self, label: str) -> None:
        self._scheduler.record_weight_version_change(label)

    def save(self, level: int) -> None:
        self._synchronise()
        self._look_for_copies()
        self._memory.save(level)

    def sleep(self, tags: str) -> None:
        self.retract()  # The overlap scheduler may still hold the last step of a request that has ended.
        self._memory.release(tags.split(","))

    def wake(self, tags: str) -> None:
        self._memory.restore(tags.split(","))
        self._synchronise()

    def _look_for_copies(self) -> None:
        if self._scheduler.forward_ct and not self._scheduler.weight_updater.offload_tags:
            for model in self._models:
                model.look_for_copies()

    def _idle(self) -> None:
        """Ends aborted requests and rests, in place of each step of a paused scheduler.

        SGLang ends an aborted request only in a step, and it spins while paused, even with --sleep-on-idle.
        """
        scheduler = self._scheduler
        requests = scheduler.collect_inflight_reqs()
        aborted = [request.rid for request in requests if request.to_finish and not request.finished()]
        if aborted:
            self.retract()
            for rid in aborted:
                scheduler.abort_request(AbortReq(rid=rid))
        scheduler.maybe_sleep_on_idle()

    def _salt(self, request: Any) -> None:
        """Keeps a request from matching what was cached before the last update that could not flush."""
        salt = f"|omnictl epoch {self._epoch}"
        if self._epoch and not (request.extra_key or "").endswith(salt):
            request.extra_key = (request.extra_key or "") + salt

    def _synchronise(self) -> None:
        """Waits for the scheduler's streams.

        With overlap a step still runs on the forward stream. The worker's own streams are not waited for.
        """
        if self._scheduler.device != "cpu":
            self._scheduler.forward_stream.synchronize()
            self._scheduler.schedule_stream.synchronize()
