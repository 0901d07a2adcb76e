"""vLLM's server runs a beam search as one request for each token. To the gate, they must be one request."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import AsyncIterator, Callable
from typing import Any

from omnictl.shim import Replica, Ticket
from omnictl.shim.errors import Error, Reason
from omnictl_vllm import compat

#: The search that the running task is a step of.
SEARCH: contextvars.ContextVar[Search | None] = contextvars.ContextVar("omnictl_beam_search", default=None)


class Search:
    """Holds a ticket from its first step to its end, so that a drain waits for all of it."""

    def __init__(self) -> None:
        self._held: Ticket | None = None
        self._aborted = False

    async def enter(self, replica: Replica, adapter: str | None, abort: Callable[[], None]) -> Ticket:
        """Admits one step of one beam. The first step has only one beam."""
        if self._held is None:
            self._held = await replica.gate.enter_async(adapter, self._abort)
        if self._aborted:
            raise Error(Reason.ABORTED, "the beam search was aborted by an update or a pause; send it again")
        return self._held.also(adapter, abort)

    def close(self) -> None:
        if self._held:
            self._held.close()

    def _abort(self) -> None:
        self._aborted = True


@functools.cache
def mark_searches() -> None:
    """Has every beam search of this process's server set `SEARCH`."""
    run = compat.BeamSearchOnlineMixin.beam_search

    @functools.wraps(run)
    async def beam_search(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        search = Search()
        token = SEARCH.set(search)
        try:
            outputs = [output async for output in run(*args, **kwargs)]  # it yields only at its end
        finally:
            SEARCH.reset(token)
            search.close()
        for output in outputs:
            yield output

    compat.BeamSearchOnlineMixin.beam_search = beam_search
