"""Runs code in a Python of its own. Unlike a fork, that goes through Python's whole shutdown."""

import os
import subprocess
import sys
import textwrap

from tests.system.gateway.site import PATIENCE

#: The first handler runs last. It complains of any thread that could still be in torch as Python shuts down.
PRELUDE = """
import atexit, os, sys, threading

WITHOUT_TENSORS = {f"omnictl-{name}" for name in ("call", "close", "lease", "survey", "watch", "catch-up")}

@atexit.register
def complain():
    names = {thread.name for thread in threading.enumerate() if thread.name.startswith("omnictl-")}
    if running := names - WITHOUT_TENSORS:
        print("still running:", sorted(running), file=sys.stderr)

import omnictl
"""


class Program(subprocess.Popen):
    def __init__(self, *parts, env=None):
        code = "\n".join(map(textwrap.dedent, (PRELUDE, *parts)))
        pipe = subprocess.PIPE
        environment = os.environ | (env or {})
        super().__init__([sys.executable, "-c", code], stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=environment)

    def finish(self):
        """Lets it past any `input()`, and returns its exit status and its errors."""
        _, errors = self.communicate("\n", PATIENCE)
        return self.returncode, errors

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)
