"""A user's own worker extension."""

from omnictl_vllm import WorkerExtension


class Own:
    def own_rank(self):
        return self.rank


class Mixed(Own, WorkerExtension):
    pass
