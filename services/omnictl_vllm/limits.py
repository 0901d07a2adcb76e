"""The settings under which omnictl cannot update vLLM's engine, be it alone or a stage of vLLM-Omni."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from omnictl.shim.errors import Error, Reason

_NO_RELOAD = "vLLM's reload does not support offloaded weights"
#: Each flag, with its place in vLLM's config and what is wrong with it.
_FLAGS = {
    "enable-eplb": ("parallel_config.enable_eplb", "it moves experts away from where the loader puts them"),
    "enable-elastic-ep": ("parallel_config.enable_elastic_ep", "it changes the set of workers"),
    "cpu-offload-gb": ("offload_config.uva.cpu_offload_gb", _NO_RELOAD),
    "offload-group-size": ("offload_config.prefetch.offload_group_size", _NO_RELOAD),
}


def check_flags(is_set: Callable[[str], object]) -> None:
    for flag, (_, why) in _FLAGS.items():
        if is_set(flag):
            raise Error(Reason.UNIMPLEMENTED, f"omnictl cannot update an engine with --{flag}, as {why}; leave it out")


def check_config(config: Any) -> None:
    check_flags(lambda flag: operator.attrgetter(_FLAGS[flag][0])(config))
