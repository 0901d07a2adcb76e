"""What a process, owner or worker, brings to a transfer between hosts."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import socket

import torch

from omnictl.internal.v1.remote_pb2 import SurveyResponse
from omnictl.transport import host_memory, nccl
from omnictl.transport.gloo import Gloo
from omnictl.transport.pair import Pair

PAIRS: dict[str, type[Pair]] = {kind.name: kind for kind in (nccl.Nccl, Gloo)}

_SETTINGS = ("NCCL_", "CUDA_VISIBLE_DEVICES")
_SECRETS = ("KEY", "PSK", "SECRET", "TOKEN", "PASSWORD")


def survey(device: torch.device, details: bool = False) -> SurveyResponse:
    """This process's free memory, and whether it can use NCCL from `device`."""
    found = SurveyResponse(host_free=host_memory.available(), nccl_obstacle=nccl.obstacle(device))
    found.node = host_memory.node()
    found.node_free = host_memory.node_free()
    if not found.nccl_obstacle:
        found.device_free = torch.cuda.mem_get_info(device)[0]
        found.nccl_version = nccl.version()
        found.nccl_without_cumem = os.environ.get("NCCL_CUMEM_ENABLE") == "0"
        host = os.environ.get("NCCL_HOSTID", socket.gethostname())
        found.nccl_gpu = f"{host}/{torch.cuda.get_device_properties(device).uuid}"
    if details:
        found.versions.update(omnictl=_release(), torch=torch.__version__.partition("+")[0])
        found.shm_free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
        for name, value in os.environ.items():
            if name.startswith(_SETTINGS) and not any(word in name for word in _SECRETS):
                found.settings[name] = value
    return found


def nccl_obstacle(trainer: SurveyResponse, worker: SurveyResponse) -> str:
    """Why the two cannot be an NCCL pair. Empty if they can."""
    for who, found in (("trainer", trainer), ("worker", worker)):
        if found.nccl_obstacle:
            return f"the {who} cannot use NCCL: {found.nccl_obstacle}"
    if trainer.nccl_version != worker.nccl_version:
        return f"the trainer has NCCL {trainer.nccl_version} and the worker {worker.nccl_version}, which do not mix"
    if trainer.nccl_gpu == worker.nccl_gpu:
        return "NCCL cannot join two processes on one GPU"
    if trainer.nccl_without_cumem != worker.nccl_without_cumem:
        who = "trainer" if trainer.nccl_without_cumem else "worker"
        return f"only the {who} has NCCL_CUMEM_ENABLE=0, and NCCL needs the same in both"
    return ""


def _release() -> str:
    try:
        return importlib.metadata.version("omnictl-rl")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
