"""A `python` that has done its imports already, which are most of the time that a small engine or trainer takes.

server.py imports the modules once, and runs each command line in a fork of itself. client.py stands in for that fork:
it hands over its arguments, variables, folder and descriptors, passes signals on, and ends as the fork does.

What a module reads from the environment while it is imported comes from the server's. The fork stays in the server's
namespaces, and is not the child of the process that asked for it. Not for a GPU, since CUDA dies in a fork.
"""

import atexit
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.paths import ROOT


class WarmPython:
    """Lasts as long as this process. `scripts` names the environment's commands that are to start warm too."""

    def __init__(self, modules, env=None, scripts=()):
        folder = Path(tempfile.mkdtemp(prefix="warm-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        address, installed = folder / "socket", Path(sys.prefix, "bin")
        self.executable = folder / "python"
        #: With these variables, `python` and the scripts are the warm ones.
        self.env = {"PATH": os.pathsep.join([str(folder), str(installed), os.environ["PATH"]])}

        client = [sys.executable, "-I", "-S", Path(__file__).with_name("client.py"), address]
        _write_command(self.executable, client)
        for script in scripts:
            _write_command(folder / script, [*client, installed / script])

        env = {**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        with socket.socket(socket.AF_UNIX) as listener:  # Clients wait in its backlog while the server imports.
            listener.bind(str(address))
            listener.listen()
            program = "from tests.helpers.warm.server import main; main()"
            argv = [sys.executable, "-u", "-c", program, str(listener.fileno()), str(self.executable), *modules]
            self._server = subprocess.Popen(
                argv, env=env, cwd=ROOT, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
            )


def _write_command(path, words):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o700)
