"""What the fork server does once, so that each of a test's many processes starts in milliseconds."""

import contextlib
import gc

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.tensor  # noqa: F401

import omnictl.client.fleet
import omnictl.owner.owner  # noqa: F401
import omnictl_torch.server  # noqa: F401
import tests.system.faults.actors  # noqa: F401
from omnictl.tensors import c_kernel

with contextlib.suppress(OSError):
    c_kernel.ready(1 << 30)
gc.freeze()
