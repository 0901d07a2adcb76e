"""The method that omnictl adds to each of Omni's workers, and what it keeps there."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

from omnictl.shim.errors import Reason
from omnictl.shim.replies import Reply, reply_of

if TYPE_CHECKING:
    from omnictl.shim import Worker
    from omnictl_vllm.omni.autoregressive import AutoregressiveStage
    from omnictl_vllm.omni.diffusion import DiffusionStage


def dispatch(worker: Any, action: str, *args: Any) -> dict[str, Reply]:
    """Runs a method of `_Rank`, and returns its reply under the worker's key."""
    if "_omnictl_rank" not in vars(worker):
        worker._omnictl_rank = _Rank(worker)
    rank = worker._omnictl_rank
    replies = {rank.key: reply_of(worker.rank, lambda: getattr(rank, action)(*args))}
    # The replica collects a command's results itself, and a slow rank should not hold back the others'.
    return _from_all_ranks(replies) if rank.is_diffusion and action != "execute" else replies


def _from_all_ranks(replies: dict[str, Reply]) -> dict[str, Reply]:
    """Gathers every rank's reply, since the multiprocess diffusion executor brings back only the first rank's."""
    import torch.distributed

    from omnictl_vllm.omni.compat import get_world_group

    world = get_world_group()
    if world.world_size == 1:
        return replies
    gathered: list[Any] = [None] * world.world_size
    try:
        torch.distributed.all_gather_object(gathered, replies, group=world.cpu_group)
    except Exception as error:
        return dict.fromkeys(replies, (Reason.WORKER_LOST.name, f"has lost a rank: {error}"))
    return {key: reply for each in gathered for key, reply in each.items()}


class _Rank:
    """One worker's side of the shim. The front end calls the public methods by name."""

    _stage: AutoregressiveStage | DiffusionStage | None = None
    _server: Worker

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self.key = uuid.uuid4().hex
        self.is_diffusion = hasattr(worker, "od_config")

    def identify(self) -> None:
        """Does nothing. The front end calls it to learn each worker's key from the replies."""

    def join(self, stage: int, ranks: dict[str, int], pipeline_path: str) -> list[Any]:
        from omnictl.shim import Worker
        from omnictl_vllm.compat import VLLM, WORKER

        VLLM.require(WORKER)
        from omnictl_vllm.omni.autoregressive import AutoregressiveStage
        from omnictl_vllm.omni.diffusion import DiffusionStage
        from omnictl_vllm.omni.sleep import Sleep

        worker = self._worker
        if self._stage is None:  # Otherwise an earlier replica was attached, and has been closed.
            built = DiffusionStage(worker) if self.is_diffusion else AutoregressiveStage(worker, pipeline_path)
            self._server = Worker(built.models, stage=stage, rank=ranks[self.key], methods_of=worker)
            self._sleep = Sleep(worker, built.root, built.models, has_kv_cache=not self.is_diffusion)
            self._stage = built
        return list(self._stage.info)

    def execute(self, command: bytes) -> bytes:
        assert self._stage is not None
        with self._stage.weights_in_place():
            return self._server.execute(command)

    def sleep(self, level: int, tags: list[str], kept: list[str]) -> None:
        self._sleep.sleep(level, tags, kept)

    def wake(self, tags: list[str]) -> None:
        self._sleep.wake(tags)
        if "weights" in tags and self._stage is not None:
            self._stage.woke()
