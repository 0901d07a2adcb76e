"""Records the calls of omnictl's Python on every thread of this process."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from collections import Counter
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import omnictl

#: Set where a trace will be asked for.
VARIABLE = "BENCHMARK_TRACE"
_ROOT = re.escape(str(Path(omnictl.__file__).parents[1]))
_OURS = re.compile(rf"{_ROOT}/(?:services/)?(omnictl(?:_\w+)?/.*\.py)")
_SHORTEST_SPAN = 0.0005
_set_everywhere = getattr(threading, "setprofile_all_threads", sys.setprofile)

_recording = False
_calls: list[tuple[str, str]] = []
_entered: dict[FrameType, float] = {}
_spans: list[tuple[float, float, str, str]] = []


def install() -> None:
    """Before Python 3.12 a running thread cannot be reached, so each carries the hook from its start, and is slower."""
    if os.environ.get(VARIABLE) and _set_everywhere is sys.setprofile:
        threading.setprofile(_hook)


def start() -> None:
    global _recording
    for records in (_calls, _entered, _spans):
        records.clear()
    _recording = True
    _set_everywhere(_hook)


def stop() -> dict[str, Any]:
    """The count of calls by function, and each longer call's start, seconds, thread and function."""
    global _recording
    _recording = False
    _set_everywhere(None)
    _entered.clear()
    return {"calls": dict(Counter(map(":".join, _calls))), "spans": list(_spans)}


def _hook(frame: FrameType, event: str, _: object) -> None:
    """A generator or coroutine that resumes counts as a call."""
    if not _recording or event not in ("call", "return"):
        return
    file = _our_file(frame.f_code.co_filename)
    if file is None:
        return
    now = time.monotonic()  # the same clock in every process
    if event == "call":
        _calls.append((file, frame.f_code.co_name))
        _entered[frame] = now
        return
    began = _entered.pop(frame, now)
    if now - began >= _SHORTEST_SPAN:
        _spans.append((began, now - began, threading.current_thread().name, f"{file}:{frame.f_code.co_name}"))


@cache
def _our_file(path: str) -> str | None:
    found = _OURS.fullmatch(path)
    return found[1] if found else None
