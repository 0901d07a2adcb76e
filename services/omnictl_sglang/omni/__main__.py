"""What `omnictl launch` runs: `python -m omnictl_sglang.omni serve ARGUMENTS`."""

import asyncio
import sys
from typing import Any

from omnictl.shim import Replica, Settings
from omnictl_sglang import command
from omnictl_sglang.omni import compat


def serve(settings: Settings) -> None:
    compat.SUPPORTED.admit(compat.IN_SERVER)
    from omnictl_sglang.omni.compat import app, launcher
    from omnictl_sglang.omni.engine import OmniEngine

    stock_runner, stock_warm_up = launcher.MultiProcessPipelineRunner, launcher.warm_up_server
    engines: list[OmniEngine] = []

    def build_runner(config: Any) -> Any:
        runner = stock_runner(config)
        engines.append(OmniEngine(runner, warms_up=not settings.wait_for_weights))
        return runner

    async def warm_up(server: Any, *args: Any, **kwargs: Any) -> None:
        """The replica starts afterwards, because the server ends if its warm-up request is refused or aborted."""
        await stock_warm_up(server, *args, **kwargs)
        (engine,) = engines
        engine.admission.warming_up = False
        try:
            # The admission must have the replica before a client can see it ready.
            replica = Replica(engine, settings, wait=False)
            engine.admission.open(replica)
            await asyncio.shield(asyncio.wrap_future(replica.started))
        except Exception:
            server.should_exit = True
            raise

    launcher.MultiProcessPipelineRunner, launcher.warm_up_server = build_runner, warm_up
    app(sys.argv[1:], prog_name="sgl-omni")


if __name__ == "__main__":
    command.run(serve)
