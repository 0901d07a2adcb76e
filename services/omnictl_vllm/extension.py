"""The methods that omnictl adds to each of vLLM's workers."""

from __future__ import annotations

import gc
import pkgutil
from typing import TYPE_CHECKING, Any

from omnictl.shim.replies import Reply, reply_of

if TYPE_CHECKING:
    from omnictl.shim import Worker
    from omnictl_vllm.model import VllmModel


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

    def omnictl_call(self, action: str, *args: Any) -> Reply:
        """Runs `_omnictl_execute` or `_omnictl_woke`, and returns its result or its error."""
        worker: Any = self
        return reply_of(worker.rank, lambda: getattr(self, f"_omnictl_{action}")(*args))

    def _omnictl_execute(self, command: bytes) -> bytes:
        starting = self._omnictl_worker is None
        if self._omnictl_worker is None:
            self._omnictl_worker, self._omnictl_model = _start(self)
        _select_device(self)
        result = self._omnictl_worker.execute(command)
        # Each sleep and wake runs the garbage collector. vLLM has frozen its own objects to keep that short, and the
        # plan's objects are as many and live as long.
        if starting and gc.get_freeze_count():
            gc.collect()
            gc.freeze()
        return result

    def _omnictl_woke(self) -> None:
        """Repairs what a sleep discarded and no update brings back."""
        if self._omnictl_model is not None:
            _select_device(self)
            self._omnictl_model.woke()


def register() -> None:
    """The `vllm.general_plugins` entry. It changes only those workers that have our extension."""
    from omnictl_vllm import compat

    compat.after_loading(WorkerExtension, _loaded)


def _loaded(worker: Any) -> None:
    """Runs before the first forward pass, and so before any graph is captured."""
    from omnictl.shim.copies import note_loaded
    from omnictl_vllm import compat

    note_loaded(worker.model_runner.get_model())
    if (manager := getattr(worker.model_runner, "lora_manager", None)) is not None:
        compat.connect_routers(compat.adapter_manager(manager), before_capture=True)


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
    """Makes the worker's device the current one.

    An in-process engine runs our commands on the replica's thread, and each thread has its own current device.
    """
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
    """Builds the class that a name from `beside` stands for."""
    if not name.startswith(_BESIDE):
        raise AttributeError(name)
    theirs = pkgutil.resolve_name(name.removeprefix(_BESIDE).replace("/", "."))
    both = theirs if issubclass(theirs, WorkerExtension) else type(theirs.__name__, (theirs, WorkerExtension), {})
    globals()[name] = both
    return both
