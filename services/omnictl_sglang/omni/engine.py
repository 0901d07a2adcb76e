"""A pipeline as an `Engine`, in the process of its coordinator."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from omnictl.shim.errors import Error, Reason
from omnictl.shim.replies import values_of
from omnictl_sglang.front_end import SchedulerEngine
from omnictl_sglang.omni import compat, routes
from omnictl_sglang.omni.admission import Admission
from omnictl_sglang.omni.process import stage_main

#: The replica watches the deadline. After a timeout of sglang-omni's, a call stays queued and its answer is left over.
FOREVER = 1e6
#: How soon a call notices that the pipeline has stopped.
POLL_SECONDS = 0.2


class OmniEngine(SchedulerEngine):
    name = "sglang-omni"
    version = compat.SUPPORTED.installed()
    admission: Admission
    no_sleep = "sglang-omni has no way to release a stage's memory; use pause"

    def __init__(self, runner: Any, warms_up: bool = False) -> None:
        """`runner` has not started yet."""
        super().__init__()
        compat.stage_workers.stage_process_main = stage_main  # for every stage process that is spawned from now on
        routes.install()
        self.model = runner.config.model_path
        self.admission = Admission({runner.config.name, self.model}, warms_up, self.controls)
        self._stages: list[str] = []
        self._started, self._ended = threading.Event(), threading.Event()
        stock_start, stock_stop = runner.start, runner.stop

        async def start(*args: Any, **kwargs: Any) -> None:
            await stock_start(*args, **kwargs)
            self._coordinator, self._loop = runner.coordinator, asyncio.get_running_loop()
            self._admin = runner.coordinator.admin
            self._order = [stage.name for stage in runner.prep.stages_cfg]
            self.admission.install(runner.coordinator)
            self._started.set()

        async def stop() -> None:
            try:
                if self.admission.replica is not None:
                    await asyncio.to_thread(self.admission.replica.close)
            finally:
                self._ended.set()
                await stock_stop()

        runner.start, runner.stop = start, stop

    def run(self, command: bytes) -> Sequence[bytes]:
        if not self._stages:
            self._join()
        return [value for ranks in self._call("run", command=command).values() for value in ranks]

    def resume(self) -> None:
        # A stage stays paused after one of its own updates has failed.
        self._stopped |= self.controls.own.has_failed
        super().resume()

    def adapters_changed(self, ids: Mapping[str, int]) -> None:
        self.admission.ever_added.update(ids)

    def _join(self) -> None:
        """Waits for the pipeline to start, finds the stages that have models, and starts their workers."""
        while not self._started.wait(POLL_SECONDS):
            self._check_alive()
        self._wait(self.admission.earlier_requests())
        found = self._call("describe")
        models = {name: ranks[0] for name, ranks in found.items() if ranks[0]["model_worker"]}
        if not models:
            raise Error(Reason.UNIMPLEMENTED, "no stage of this pipeline runs a ModelWorker under an OmniScheduler")
        logical = self._coordinator.replica_topology.logical_name
        several = len({logical(name) for name in models}) > 1
        self._stages = list(found)
        self.workers = sum(map(len, found.values()))
        takes_adapters = any(model["adapters"] for model in models.values())
        self.no_lora = "" if takes_adapters else next(iter(models.values()))["no_lora"]
        places = {name: [self._order.index(name), logical(name) if several else ""] for name in found}
        self._call("join", places=places)

    def _call(self, action: str, **arguments: Any) -> dict[str, list[Any]]:
        """Runs a method of `Rank` on every rank, and returns the values of each stage that has workers."""
        payload = {"action": action, "arguments": arguments, "_admin_timeout_s": FOREVER}
        reply = self._wait(self._admin(compat.NAME, payload, stages=self._stages or None, timeout_s=FOREVER))
        values = {}
        for stage in reply["results"]:
            if not stage["success"]:
                raise Error(Reason.ENGINE_FAILED, f"stage {stage['stage']}: {stage['error'] or stage['message']}")
            ranks = [rank["data"] for rank in stage["data"].get("rank_results", [stage])]
            if all("reply" in rank for rank in ranks):  # A stage that does not know an action also reports success.
                values[stage["stage"]] = values_of((rank["reply"] for rank in ranks), f"stage {stage['stage']}")
        return values

    def _wait(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._check_alive()
            return future.result()
        finally:
            future.cancel()

    def _check_alive(self) -> None:
        if self._ended.is_set() or (self._started.is_set() and not self._coordinator.running):
            raise Error(Reason.WORKER_LOST, "the pipeline has stopped")
