"""`omnictl.attach` for an `sglang.Engine`."""

from __future__ import annotations

import atexit
import contextlib
from typing import Any

from omnictl.shim import Settings
from omnictl.shim.errors import Error, Reason
from omnictl_sglang import patches
from omnictl_sglang.channel import NOT_RUNNING
from omnictl_sglang.engine import SglangEngine
from omnictl_sglang.front_end import AttachedReplica


class EngineReplica(AttachedReplica):
    """The replica of an `sglang.Engine`. It ends with `engine.shutdown()`."""

    _shim: SglangEngine

    def __init__(self, engine: Any, settings: Settings) -> None:
        if engine.tokenizer_manager is None:
            raise Error(Reason.WRONG_STATE, NOT_RUNNING)
        if "generate_request" in vars(engine.tokenizer_manager):
            raise Error(Reason.WRONG_STATE, "omnictl is attached to this engine already")
        if engine.tokenizer_manager.is_pause:
            raise Error(Reason.WRONG_STATE, "the engine is paused; call continue_generation before you attach")
        self._shim = SglangEngine(engine.tokenizer_manager, engine.port_args)
        stock_shutdown = engine.shutdown

        def shutdown() -> None:
            self.close()
            stock_shutdown()

        self._undo = contextlib.ExitStack()
        self._undo.callback(patches.shadow(engine, {"shutdown": shutdown}))
        self._undo.callback(self._shim.channel.close)
        try:
            super().__init__(self._shim, settings)
        except BaseException:
            self._shim.admission.remove()
            self._undo.close()
            raise
        self._shim.admission.open(self)
        atexit.register(self.close)
        self._undo.callback(atexit.unregister, self.close)

    def close(self) -> None:
        with self._undo:
            super().close()
