"""What `omnictl launch` runs: `python -m omnictl_sglang serve|launch_server ARGUMENTS`."""

import runpy
import sys

from omnictl.shim import Settings
from omnictl_sglang import command, compat


def serve(settings: Settings) -> None:
    compat.SGLANG.admit(compat.IN_SERVER)
    from omnictl_sglang import server

    server.install(settings)
    if sys.argv[1] == "launch_server":
        del sys.argv[1]
        runpy.run_module("sglang.launch_server", run_name="__main__")
    else:
        compat.main()


if __name__ == "__main__":
    command.run(serve)
