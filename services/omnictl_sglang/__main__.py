"""What `omnictl launch` runs: `python -m omnictl_sglang serve|launch_server ARGUMENTS`."""

import runpy
import sys

from omnictl.errors import Error, Reason
from omnictl.shim import Settings
from omnictl_sglang import server


def main() -> None:
    settings = Settings.from_env()
    if settings is None:
        raise Error(Reason.INVALID_ARGUMENT, "start SGLang with `omnictl launch -- sglang serve ...`")
    server.install(settings)
    if settings.wait_for_weights:  # SGLang ends itself when its warm-up request is refused.
        sys.argv.append("--skip-server-warmup")
    if sys.argv[1] == "launch_server":
        del sys.argv[1]
        runpy.run_module("sglang.launch_server", run_name="__main__")
    else:
        from sglang.cli.main import main as sglang

        sglang()


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"omnictl: {error}")
