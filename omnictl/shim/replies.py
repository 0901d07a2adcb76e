"""Carries a rank's result or error through an engine's own dispatch, where an exception could end the engine."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from omnictl.errors import Error, Reason, as_error, located
from omnictl.fanout import combined

_log = logging.getLogger("omnictl")

#: `["", value]` for a result, or `[reason's name, message]` for an error. Every engine can serialise these.
Reply = Sequence[Any]


def reply_of(rank: int, action: Callable[[], object]) -> Reply:
    """Runs `action` in a worker, and returns its result or its error. It never raises."""
    try:
        return ["", action()]
    except Exception as exception:
        if not isinstance(exception, Error):
            _log.exception("omnictl failed in rank %d", rank)
        error = located(as_error(exception, Reason.ENGINE_FAILED), f"rank {rank}")
        return [error.reason.name, error.message]


def values_of(replies: Iterable[Reply], place: str = "") -> list[Any]:
    """The ranks' values, in the front end. Raises if any rank failed, and names `place`, such as a stage."""
    replies = list(replies)
    if errors := [Error(Reason[reason], message) for reason, message in replies if reason]:
        raise located(combined(errors), place) if place else combined(errors)
    return [value for _, value in replies]
