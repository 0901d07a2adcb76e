"""`omnictl.attach` for an `sglang.Engine`."""

from __future__ import annotations

import atexit
import contextlib
from typing import Any

from omnictl.errors import Error, Reason
from omnictl.shim import Settings
from omnictl_sglang import hooks
from omnictl_sglang.channel import Channel
from omnictl_sglang.engine import SglangEngine
from omnictl_sglang.front_end import AttachedReplica


class EngineReplica(AttachedReplica):
    """It ends with `engine.shutdown()`."""

    def __init__(self, engine: Any, settings: Settings) -> None:
        if getattr(engine, "send_to_rpc", None) is None:
            raise Error(
                Reason.WRONG_STATE,
                "this Engine cannot reach its schedulers; attach to one that is running, on node 0, "
                "in the process that built it",
            )
        if "generate_request" in vars(engine.tokenizer_manager):
            raise Error(Reason.WRONG_STATE, "omnictl is attached to this engine already")
        if engine.tokenizer_manager.is_pause:
            raise Error(Reason.WRONG_STATE, "the engine is paused; call continue_generation before you attach")
        channel = Channel(engine.send_to_rpc)
        stock_rpc, stock_shutdown = engine.collective_rpc, engine.shutdown

        def collective_rpc(method: str, **kwargs: Any) -> None:
            with channel.lock:
                stock_rpc(method, **kwargs)

        def shutdown() -> None:
            self.close()
            stock_shutdown()

        self._shim = SglangEngine(engine.tokenizer_manager, channel)
        self._undo = contextlib.ExitStack()
        self._undo.callback(hooks.shadow(engine, {"collective_rpc": collective_rpc, "shutdown": shutdown}))
        self._undo.callback(channel.close)
        try:
            super().__init__(self._shim, settings)
        except BaseException:
            self._shim.door.remove()
            self._undo.close()
            raise
        self._shim.door.replica = self
        atexit.register(self.close)
        self._undo.callback(atexit.unregister, self.close)

    def close(self) -> None:
        with self._undo:
            super().close()
