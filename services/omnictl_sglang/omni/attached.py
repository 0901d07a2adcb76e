"""`omnictl.attach` for a `MultiProcessPipelineRunner`."""

from __future__ import annotations

import asyncio
from typing import Any

from omnictl.shim import Settings
from omnictl.shim.errors import Error, Reason
from omnictl_sglang.front_end import AttachedReplica
from omnictl_sglang.omni.engine import OmniEngine


class PipelineReplica(AttachedReplica):
    """The replica of a pipeline. It is ready when `runner.start()` returns, and ends with `runner.stop()`."""

    def __init__(self, runner: Any, settings: Settings) -> None:
        if runner.groups:
            raise Error(
                Reason.WRONG_STATE,
                "sglang-omni loads no plugins, so omnictl must enter its stages as they start; "
                "call omnictl.attach(runner) before `await runner.start()`",
            )
        if "stop" in vars(runner):
            raise Error(Reason.WRONG_STATE, "omnictl was attached to this pipeline already; build a new runner")
        self._shim = OmniEngine(runner)
        try:
            super().__init__(self._shim, settings, wait=False)
        except BaseException:
            del runner.start, runner.stop
            raise
        self._shim.admission.open(self)
        stock_start = runner.start

        async def start(*args: Any, **kwargs: Any) -> None:
            if runner.started:
                return await stock_start(*args, **kwargs)  # It refuses a second start.
            try:
                await stock_start(*args, **kwargs)
                await asyncio.shield(asyncio.wrap_future(self.started))
            except BaseException:
                await runner.stop()
                raise

        runner.start = start
