"""Tables and progress for people, JSON for scripts. Results go to stdout, and all else to stderr."""

from __future__ import annotations

import json
import sys

from omnictl.errors import Error


def print_failure(error: Error, as_json: bool) -> None:
    print(f"omnictl: {error} [{error.reason}]", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": {"reason": error.reason.name, "message": error.message}}))
