"""SGLang as an `Engine`, in the process of its tokenizer manager."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import sglang

from omnictl.errors import Error, Reason
from omnictl.shim import Engine
from omnictl_sglang import hooks
from omnictl_sglang.channel import Channel
from omnictl_sglang.door import Door
from omnictl_sglang.model import OPTIONS

#: Settings under which one gate does not see every request, one message does not reach every rank at the same step,
#: or a cache outlives the weights. Each has its flag, and the value with which it is off.
UNSUPPORTED = {
    "--tokenizer-worker-num": 1,
    "--dp-size": 1,
    "--attn-dp-size": 1,
    "--pp-size": 1,
    "--disaggregation-mode": "null",
    "--enable-eplb": False,
    "--hicache-storage-backend": None,
    "--enable-lmcache": False,
}


class SglangEngine(Engine):
    name = "sglang"
    version = sglang.__version__
    options = OPTIONS

    def __init__(self, tokenizer: Any, channel: Channel) -> None:
        hooks.require(hooks.IN_FRONT_END)
        setting = tokenizer.config_value
        for flag, off in UNSUPPORTED.items():
            if (setting(flag[2:].replace("-", "_")) or off) != off:
                raise Error(Reason.UNIMPLEMENTED, f"omnictl does not support SGLang's {flag}; start it without")
        self.model = tokenizer.served_model_name
        self.workers = setting("tp_size")
        if setting("enable_memory_saver"):
            self.sleep_tags, self.no_sleep = ("weights", "kv_cache"), ""
        else:
            self.no_sleep = "start SGLang with --enable-memory-saver to let it sleep"
        flags = "--enable-lora, --max-lora-rank and --lora-target-modules"
        self.no_lora = "" if tokenizer.enable_lora else f"start SGLang with {flags} to let it take adapters"

        self._tokenizer, self._channel = tokenizer, channel
        self._stopped = False
        #: True from `pause` to `resume`.
        self.paused = False
        channel.call("join")
        self.door = Door(tokenizer)

    def run(self, command: bytes) -> Sequence[bytes]:
        return [base64.b64decode(self._channel.call("run", command=base64.b64encode(command).decode()))]

    def pause(self, keep: bool) -> None:
        self.paused = True
        if keep:
            self._stopped = True
            self._channel.call("pause")
        else:  # A scheduler with no requests takes no steps, so the pause is shorter by two messages.
            self.door.wait_for_earlier_requests()

    def resume(self) -> None:
        if self._stopped:
            self._channel.call("resume")
        self.paused = self._stopped = False

    def clear_caches(self) -> None:
        self._channel.call("clear_caches")
        if self._tokenizer.mm_processor is not None:
            self._tokenizer.mm_processor.clear_preprocess_cache()

    def label(self, version: int) -> None:
        self._channel.call("label", version=version)
        self._tokenizer.record_config_updates("omnictl", weight_version=str(version))

    def adapters_changed(self, ids: Mapping[str, int]) -> None:
        self.door.adapters = dict(ids)

    def sleep(self, level: int, tags: Sequence[str]) -> None:
        self._stopped = True
        self._channel.call("sleep", level=level, tags=",".join(tags))

    def wake(self, tags: Sequence[str]) -> None:
        self._channel.call("wake", tags=",".join(tags))
