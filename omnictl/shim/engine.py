"""The front end's half of a shim."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence

from omnictl.errors import Error, Reason

Options = Mapping[str, bool | int | str]


class Engine(abc.ABC):
    """Controls one engine as a whole.

    The replica calls these methods from one thread of its own, one at a time, and watches the deadline itself. So block
    for as long as the engine takes, and never hand a timeout to the engine's executor.
    """

    #: The engine's name, such as "vllm", its version, and the model's name or path.
    name: str
    version: str
    model: str
    #: How many workers `run` reaches, over all stages.
    workers: int = 1
    #: The `in_flight` modes that have a meaning here.
    in_flight: Collection[str] = ("drain", "abort", "keep")
    #: The kinds of memory that a sleep can free. Empty if the engine cannot sleep.
    sleep_tags: Sequence[str] = ()
    #: Why the engine cannot sleep, and why it takes no adapters, each with the way out. Empty if it can.
    no_sleep: str = "this engine cannot sleep"
    no_lora: str = "this engine takes no adapters"
    #: The `engine_options` that an update may carry, with their types.
    options: Mapping[str, type] = {}
    #: Only for the embedded engine: the collective RPC methods that are requests. The caller's own thread runs them,
    #: and they pass the gate themselves.
    requests: Mapping[str, Callable[..., object]] = {}

    @abc.abstractmethod
    def run(self, command: bytes) -> Sequence[bytes]:
        """Has every rank of every stage call `Worker.execute(command)` on the engine's own thread, between steps.

        Returns whichever results the engine's dispatch brings back, in any order; the replica fetches the rest from
        the workers' servers. It must work while the engine generates, is paused or sleeps.
        """

    def pause(self, keep: bool) -> None:  # noqa: B027
        """Stops stepping. The gate is closed. With `keep`, requests are still running, to go on after `resume`."""

    def resume(self) -> None:  # noqa: B027
        """Undoes `pause`."""

    def clear_caches(self) -> None:  # noqa: B027
        """Forgets all that was computed with the old weights. Called after a write, while paused."""

    def label(self, version: int) -> None:  # noqa: B027
        """Sets the version that the engine's own responses show. Called after a write, while paused."""

    def adapters_changed(self, ids: Mapping[str, int]) -> None:  # noqa: B027
        """Tells a front end that lists or checks adapter names which ones exist now."""

    def close(self) -> None:  # noqa: B027
        """Undoes what the shim did to the engine. Called last when the replica closes, on the closing thread."""

    def keep_through_sleep(self, written: Collection[str]) -> Collection[str]:
        """Called before a level-2 sleep of the weights, with the components that updates have written so far.

        Returns the components that this sleep will keep. The trainer must send all others again.
        """
        return ()

    def sleep(self, level: int, tags: Sequence[str]) -> None:
        """Frees the memory of `tags`, all of which are awake. Called while paused, with no requests."""
        raise Error(Reason.UNIMPLEMENTED, self.no_sleep)

    def wake(self, tags: Sequence[str]) -> None:
        """Takes back the memory of `tags`, with adapters and derived buffers intact.

        Each tag was given to `sleep`, but a sleep that failed half-way may have left some of them awake.
        """
        raise Error(Reason.UNIMPLEMENTED, self.no_sleep)
