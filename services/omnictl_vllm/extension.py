"""The methods that omnictl adds to each of vLLM's workers."""

from __future__ import annotations

import gc
import logging
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omnictl.shim import Worker
    from omnictl_vllm.model import VllmModel

_log = logging.getLogger("omnictl")

#: Starts a name in this module that stands for a user's extension with ours mixed in. The name carries the user's
#: class, because it is the one thing that reaches every worker: Ray's actors do not inherit our environment.
_BESIDE = "beside:"


class WorkerExtension:
    """Name this as `worker_extension_cls`, or add it to the bases of your own extension.

    Its methods never raise. That would kill an engine under Ray, and at two ranks the next call would get the error.
    """

    # vLLM adds an extension to its worker's bases, and never calls its `__init__`.
    _omnictl_worker: Worker | None = None
    _omnictl_model: VllmModel | None = None

    def omnictl_execute(self, command: bytes) -> bytes | str:
        """Returns the command's result, or why this rank has no worker."""
        starting = self._omnictl_worker is None
        try:
            if self._omnictl_worker is None:
                self._omnictl_worker, self._omnictl_model = _start(self)
            _select_device(self)
        except Exception as error:
            _log.exception("omnictl cannot start in this worker")
            return f"{type(error).__name__}: {error}"
        result = self._omnictl_worker.execute(command)
        # Each sleep and wake runs the garbage collector. vLLM has hidden its own objects from it, and the plan is as
        # lasting and as large.
        if starting and gc.get_freeze_count():
            gc.collect()
            gc.freeze()
        return result

    def omnictl_woke(self) -> bytes | str:
        """Repairs what a sleep discarded and no update brings back. Returns text if that fails."""
        try:
            if self._omnictl_model is not None:
                _select_device(self)
                self._omnictl_model.woke()
        except Exception as error:
            _log.exception("omnictl cannot restore this worker's adapters")
            return f"{type(error).__name__}: {error}"
        return b""


def _start(worker: Any) -> tuple[Worker, VllmModel]:
    from omnictl.shim import Worker
    from omnictl_vllm import compat

    compat.VLLM.require(compat.WORKER)
    from omnictl_vllm.model import models_of

    models, parallel = models_of(worker), worker.vllm_config.parallel_config
    # Each data-parallel engine counts its ranks from 0.
    rank = parallel.data_parallel_index * parallel.world_size + worker.rank
    return Worker(models, rank=rank, methods_of=worker), models[""][0]


def _select_device(worker: Any) -> None:
    """An in-process engine runs our commands on the replica's thread, and each thread has its own current device."""
    if worker.device.type != "cpu":
        import torch

        from omnictl_vllm.compat import current_platform

        if torch.accelerator.current_device_index() != worker.device.index:
            current_platform.set_device(worker.device)


def beside(user_extension: str | None) -> str:
    """The `worker_extension_cls` that has the user's methods and ours."""
    if not user_extension:
        return "omnictl_vllm.WorkerExtension"
    return f"{__name__}.{_BESIDE}{user_extension.replace('.', '/')}"


def __getattr__(name: str) -> type:
    if not name.startswith(_BESIDE):
        raise AttributeError(name)
    theirs = pkgutil.resolve_name(name.removeprefix(_BESIDE).replace("/", "."))
    both = theirs if issubclass(theirs, WorkerExtension) else type(theirs.__name__, (theirs, WorkerExtension), {})
    globals()[name] = both
    return both
