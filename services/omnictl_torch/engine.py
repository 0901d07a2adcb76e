"""What the replica controls: one worker, whose commands run between steps."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from omnictl.shim import Engine, Worker
from omnictl_torch.adapters import Adapter
from omnictl_torch.memory import Memory
from omnictl_torch.model import ModuleModel
from omnictl_torch.turns import Turns


class EmbeddedEngine(Engine):
    name = "embedded"
    version = str(torch.__version__)
    # A step keeps no cache of ours. The tag is accepted so that a trainer need not know which engine it talks to.
    sleep_tags = ("weights", "kv_cache")
    no_sleep = no_lora = ""

    def __init__(self, module: torch.nn.Module, name: str, requests: Mapping[str, Callable[..., Any]]) -> None:
        self.model = name
        self.requests = requests
        self.turns = Turns()
        self.weights_version = 0
        self.adapters_by_name: Mapping[str, Adapter] = {}
        self._model = ModuleModel(module)
        self.adapters = self._model.adapters
        self._memory = Memory(module)
        self._memory.leave_files()
        self._worker = Worker({"": self._model}, methods_of=module)
        #: The thread that is running a command.
        self._commander: int | None = None

    @property
    def commanding(self) -> bool:
        """Whether the caller runs inside a command, as a method called by collective RPC does."""
        return self._commander == threading.get_ident()

    def run(self, command: bytes) -> Sequence[bytes]:
        with self._alone():
            return [self._worker.execute(command)]

    def pause(self, keep: bool) -> None:
        self.turns.set_paused(True)
        with self._alone():
            self._model.synchronize()

    def resume(self) -> None:
        self.turns.set_paused(False)

    def label(self, version: int) -> None:
        self.weights_version = version

    def adapters_changed(self, ids: Mapping[str, int]) -> None:
        self.adapters_by_name = {name: self.adapters.by_id[adapter_id] for name, adapter_id in ids.items()}

    def sleep(self, level: int, tags: Sequence[str]) -> None:
        if "weights" in tags:
            with self._alone():
                self._memory.sleep(discard=level == 2)

    def wake(self, tags: Sequence[str]) -> None:
        if "weights" in tags:
            with self._alone():
                self._memory.wake()
                self._model.synchronize()

    def close(self) -> None:
        """Hands the module back. Weights that a sleep discarded stay NaN, so that nobody takes them for real."""
        self.adapters.close()
        self.adapters_by_name = {}
        if not self._memory.discarded:
            self._memory.wake()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Waits until no step is open, and keeps new ones out until the block ends."""
        with self.turns.command():
            self._commander = threading.get_ident()
            try:
                yield
            finally:
                self._commander = None
