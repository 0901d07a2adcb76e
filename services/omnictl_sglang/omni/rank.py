"""A stage that runs a `ModelWorker`. Its scheduler's admin queue keeps the ranks in step."""

from __future__ import annotations

import pkgutil
import time
from collections.abc import Callable, Mapping
from typing import Any

from omnictl.shim import LoraPair, Model
from omnictl.shim.engine import Options
from omnictl.shim.errors import Error, Reason
from omnictl.shim.model import Tensors
from omnictl_sglang.adapters import lora_id
from omnictl_sglang.compat import IN_MODEL, get_lora
from omnictl_sglang.model import RunnerModel, clear_embedding_cache
from omnictl_sglang.omni import compat, stage
from omnictl_sglang.omni.compat import IncomingMessage, override_server_args
from omnictl_sglang.omni.talker import ThinkerEmbeddings

#: What the checkpoint has before the names of a sub-model.
PREFIXES = {"Qwen3OmniThinkerForCausalLM": "thinker.", "Qwen3OmniTalker": "talker."}
#: How long a stage that has reported ready may take to start its loop.
LOOP_SECONDS = 60


def in_stage(settings: str, stage_name: str) -> str:
    return f"{settings} in the engine section of the stage {stage_name}"


def no_lora(stage_name: str) -> str:
    return f"set {in_stage('enable_lora, max_lora_rank and lora_target_modules', stage_name)} to let it take adapters"


class StageModel(RunnerModel):
    def __init__(self, scheduler: Any, stage_name: str) -> None:
        worker = scheduler.tp_worker
        super().__init__(worker.model_runner, PREFIXES.get(worker.model_arch_override, ""))
        self.shares_checkpoint = worker.model_arch_override is not None
        #: Rises with each update. A flush fails while a request runs, and for one pass after it has ended.
        self.epoch = 0
        #: The adapters that new requests may use. SGLang may hold others, for requests that are ending.
        self.offered: set[int] = set()
        self._scheduler, self._stage_name = scheduler, stage_name

    def spell(self, setting: str) -> str:
        return in_stage(setting, self._stage_name)

    def check(self, options: Options) -> bool:
        if reason := self.runner.weight_update_blocked_reason():
            raise Error(Reason.UNIMPLEMENTED, reason)
        return super().check(options)

    def finish(self, version: int, options: Options) -> None:
        self.epoch += 1
        stage.clear_output_caches()
        clear_embedding_cache()
        super().finish(version, options)

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        if not self.adapters:
            raise Error(Reason.UNIMPLEMENTED, no_lora(self._stage_name))
        super().add_adapter(adapter_id, pairs)
        self.offered.add(adapter_id)

    def remove_adapter(self, adapter_id: int) -> None:
        """Frees every removed adapter that no request uses any more.

        The coordinator forgets an aborted request before a scheduler does, so its adapter waits for a later call.
        """
        self.offered.discard(adapter_id)
        scheduler = self._scheduler
        batches = filter(None, [scheduler.running_batch, scheduler.last_batch])
        running = [request for batch in batches for request in batch.reqs]
        requests = [*scheduler.waiting_queue, scheduler.chunked_req, *running]
        used = {request.lora_id for request in requests if request is not None and not request.finished()}
        for held in self.adapters.held() if self.adapters else ():
            if held not in self.offered and lora_id(held) not in used:
                super().remove_adapter(held)

    def _load(self, tensors: Tensors, options: Options) -> None:
        """Some loaders look parameters up in a table from start-up, and a reload swaps quantised ones for blanks."""
        table = getattr(self.module, "cached_params_dict", None)
        if table is None:
            return super()._load(tensors, options)
        vars(self.module)["cached_params_dict"] = dict(self.module.named_parameters())
        try:
            super()._load(tensors, options)
        finally:
            vars(self.module)["cached_params_dict"] = table


class ModelRank(stage.Rank):
    def __init__(self, scheduler: Any, spec: Any) -> None:
        super().__init__(scheduler, spec)
        stock_admin, stock = scheduler.admin, scheduler.run_admin_action

        def admin(action: str, payload: Any = None) -> Any:
            """Until its loop runs, a scheduler acts on the caller's thread, and its ranks fall out of step for good."""
            deadline = time.monotonic() + LOOP_SECONDS
            while action == compat.NAME and not scheduler.should_enqueue_admin():
                if time.monotonic() > deadline:
                    raise Error(Reason.TIMEOUT, "the stage's scheduler has not begun to run; see sglang-omni's log")
                time.sleep(0.01)
            return stock_admin(action, payload)

        def run_admin_action(action: str, payload: Any = None) -> Any:
            return self.answer(payload) if action == compat.NAME else stock(action, payload)

        scheduler.admin, scheduler.run_admin_action = admin, run_admin_action

    def describe(self) -> dict[str, Any]:
        compat.SUPPORTED.require([*compat.IN_SCHEDULER, *IN_MODEL])
        if any(kind.__name__ == "PDKVLifecycle" for kind in type(self._scheduler).__mro__):
            raise Error(Reason.UNIMPLEMENTED, "omnictl does not support separate prefill and decode stages")
        if get_lora().enable_lora_overlap_loading:
            raise Error(Reason.UNIMPLEMENTED, "sglang-omni cannot serve adapters with enable_lora_overlap_loading")
        adapters = self._scheduler.tp_worker.model_runner.lora_manager is not None
        return {"model_worker": True, "adapters": adapters, "no_lora": no_lora(self._spec.stage_name)}

    def run(self, command: bytes) -> bytes:
        self._scheduler.resolve_pending_async()  # With async decode, one step is still in flight.
        if self._scheduler.forward_ct:
            self._model.look_for_copies()
        return super().run(command)

    def pause(self) -> None:
        self._scheduler.admin_pause_generation({"mode": "in_place"})

    def retract(self) -> None:
        self._scheduler.admin_pause_generation({"mode": "retract"})

    def resume(self) -> None:
        self._scheduler.admin_continue_generation({"torch_empty_cache": False})

    def label(self, label: str) -> None:
        override_server_args(self._scheduler.server_args, compat.NAME, weight_version=label)

    def _models(self, component: str) -> Mapping[str, Model]:
        scheduler = self._scheduler
        self._model = StageModel(scheduler, self._spec.stage_name)
        # sglang-omni always leaves this off, and then nothing keeps a batch within max_loras_per_batch.
        scheduler.enable_lora = self._model.adapters is not None
        scheduler.enqueue_built_request = self._marking(scheduler.enqueue_built_request)
        if scheduler.tp_size == 1:
            scheduler.abort = self._between_steps(scheduler.abort)
        if scheduler.is_entry_rank:
            scheduler.admin_queue.put = self._waking(scheduler.admin_queue.put)
        models: dict[str, Model] = {self._model.prefix.rstrip(".") or component: self._model}
        if self._spec.factory == compat.TALKER:
            (builder,) = stage.built(pkgutil.resolve_name(compat.TALKER_PREFILL))
            models["thinker"] = ThinkerEmbeddings(builder.model_path)
        return models

    def _marking(self, enqueue: Callable[..., None]) -> Callable[..., None]:
        """Wraps `enqueue`, to give each request its adapter and its cache key.

        No request builder sets an adapter. The cache key follows the stages upstream too, by the gate's epoch.
        """

        def mark(payload: Any, stream_done: bool, data: Any, **kwargs: Any) -> None:
            note = str(payload.request.metadata.get(compat.NAME))
            adapter_id = note.rpartition(" ")[2]
            if adapter_id.isdecimal() and int(adapter_id) in self._model.offered:
                data.req.lora_id = lora_id(int(adapter_id))
            enqueue(payload, stream_done, data, **kwargs)
            data.req.extra_key = f"{data.req.extra_key or ''}|omnictl {self._model.epoch} {note}"

        return mark

    def _between_steps(self, abort: Callable[..., None]) -> Callable[..., None]:
        """Wraps `abort`, to run it on the scheduler's thread, as sglang-omni does only with several ranks or sessions.

        On the stage's thread it frees the KV of a request that is just ending, which the scheduler then frees again.
        """

        def hand_over(request_id: str, **options: Any) -> None:
            if self._scheduler.should_enqueue_admin():
                self._scheduler.inbox.put(IncomingMessage(request_id=request_id, type="abort"))
            else:
                abort(request_id, **options)

        return hand_over

    def _waking(self, put: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wraps the admin queue's `put`, to wake the scheduler.

        An idle scheduler waits up to 20 ms on its inbox before it looks at its admin queue.
        """

        def wake(item: Any) -> None:
            put(item)
            self._scheduler.inbox.put(IncomingMessage(request_id="", type="wakeup"))

        return wake
