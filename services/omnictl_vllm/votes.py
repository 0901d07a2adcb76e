"""Keeps a rank from waiting for ever in a collective of post-load processing, when another rank's write has failed.

Before each collective, and once as the write ends, the ranks tell each other over the CPU what they are about to do.
A rank that has failed goes straight to its last vote, which the others meet in place of the collective.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from omnictl.shim.errors import Error, Reason
from omnictl_vllm.compat import parallel_state

#: Online fp8 reduces each layer's largest value, and MLA may gather its projections.
_COLLECTIVES = (
    (torch.distributed, "all_reduce"),
    (parallel_state.GroupCoordinator, "all_reduce"),
    (parallel_state.GroupCoordinator, "all_gather"),
)


class _Votes:
    def __init__(self) -> None:
        self._group: Any = None
        self._abandoned = False
        self._all_reduce = torch.distributed.all_reduce

    @contextlib.contextmanager
    def during_write(self) -> Iterator[None]:
        """Puts a vote before every collective, until the block ends."""
        group = _widest_group()
        if self._group is not None or group.world_size == 1:  # a draft's write lies inside its target's
            yield
            return
        self._group = group
        self._abandoned = False
        try:
            with contextlib.ExitStack() as stack:
                for owner, name in _COLLECTIVES:
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, self._after_a_vote(getattr(owner, name)))
                yield
        finally:
            try:
                if not self._abandoned:
                    self._vote(going_on=False)
            finally:
                self._group = None

    def _after_a_vote(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def voted(*args: Any, **kwargs: Any) -> Any:
            if self._abandoned or not self._vote(going_on=True):
                self._abandoned = True
                raise Error(Reason.WRITE_FAILED, "another rank has failed, so this one cannot process its layers")
            return collective(*args, **kwargs)

        return voted

    def _vote(self, *, going_on: bool) -> bool:
        """Tells the other ranks whether this one goes on to a collective, and returns whether all do."""
        vote = torch.tensor(int(going_on), device="cpu")
        self._all_reduce(vote, op=torch.distributed.ReduceOp.MIN, group=self._group.cpu_group)
        return bool(vote)


def _widest_group() -> Any:
    """The ranks that share a layer. Experts may also be cut across data-parallel engines."""
    with contextlib.suppress(AssertionError):  # a dense model has no such group
        return parallel_state.get_ep_group()
    return parallel_state.get_tp_group()


VOTES = _Votes()
