"""What `omnictl launch` runs: `python -m omnictl_sglang.omni serve ARGUMENTS`."""

import asyncio
import sys
from typing import Any

from omnictl.errors import Error, Reason
from omnictl.shim import Replica, Settings
from omnictl_sglang.omni import hooks
from omnictl_sglang.omni.engine import OmniEngine


def main() -> None:
    settings = Settings.from_env()
    if settings is None:
        raise Error(Reason.INVALID_ARGUMENT, "start sglang-omni with `omnictl launch -- sgl-omni serve ...`")
    hooks.require(hooks.IN_SERVER)
    from sglang_omni.cli import app
    from sglang_omni.serve import launcher

    stock_runner, stock_warm_up = launcher.MultiProcessPipelineRunner, launcher.warm_up_server
    engines: list[OmniEngine] = []

    def build_runner(config: Any) -> Any:
        engines.append(OmniEngine(runner := stock_runner(config), warms_up=not settings.wait_for_weights))
        return runner

    async def warm_up(server: Any, *args: Any, **kwargs: Any) -> None:
        """The replica starts afterwards, because the server ends if its warm-up request is refused or aborted."""
        await stock_warm_up(server, *args, **kwargs)
        (engine,) = engines
        engine.door.warming_up = False
        try:
            engine.door.replica = await asyncio.to_thread(Replica, engine, settings)
        except Exception:
            server.should_exit = True
            raise

    launcher.MultiProcessPipelineRunner, launcher.warm_up_server = build_runner, warm_up
    app([*sys.argv[1:], *(["--skip-server-warmup"] if settings.wait_for_weights else [])], prog_name="sgl-omni")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"omnictl: {error}")
