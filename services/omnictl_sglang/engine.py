"""SGLang as an `Engine`, in the process of its tokenizer manager."""

from __future__ import annotations

import base64
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from omnictl_sglang import compat, limits
from omnictl_sglang.admission import Admission
from omnictl_sglang.channel import Channel
from omnictl_sglang.front_end import SchedulerEngine


class SglangEngine(SchedulerEngine):
    name = "sglang"
    version = compat.SGLANG.installed()
    admission: Admission

    def __init__(self, tokenizer: Any, port_args: Any) -> None:
        super().__init__()
        setting = functools.partial(compat.setting, tokenizer)
        limits.check(setting)
        self.model = tokenizer.served_model_name
        self.workers = setting("dp_size") * setting("tp_size")
        if setting("enable_memory_saver"):
            self.sleep_tags, self.no_sleep = ("weights", "kv_cache"), ""
        else:
            self.no_sleep = "start SGLang with --enable-memory-saver to let it sleep"
        flags = "--enable-lora, --max-lora-rank and --lora-target-modules"
        self.no_lora = "" if tokenizer.enable_lora else f"start SGLang with {flags} to let it take adapters"

        self._tokenizer = tokenizer
        self.channel = Channel(port_args, setting("dp_size"))
        try:
            self.channel.call("join")
            self.admission = Admission(tokenizer, self.controls)
        except BaseException:
            self.channel.close()
            raise

    def run(self, command: bytes) -> Sequence[bytes]:
        return list(map(base64.b64decode, self._call("run", command=base64.b64encode(command).decode())))

    def pause(self, keep: bool) -> None:
        super().pause(keep)
        if not keep:
            self.admission.wait_for_earlier_requests()

    def clear_caches(self) -> None:
        self._call("clear_caches")
        if self._tokenizer.mm_processor is not None:
            self._tokenizer.mm_processor.clear_preprocess_cache()

    def label(self, version: int) -> None:
        super().label(version)
        self._tokenizer.record_config_updates("omnictl", weight_version=self.controls.own.shown(version))

    def adapters_changed(self, ids: Mapping[str, int]) -> None:
        self.admission.adapters = dict(ids)

    def keep_through_sleep(self, written: Collection[str]) -> Collection[str]:
        return ["draft"]

    def sleep(self, level: int, tags: Sequence[str]) -> None:
        if "weights" in tags:  # All ranks must agree that this worked, because they meet in a barrier next.
            self._call("save", level=level)
        self._stopped = True
        self._call("sleep", tags=",".join(tags))

    def wake(self, tags: Sequence[str]) -> None:
        self._call("wake", tags=",".join(tags))

    def _call(self, action: str, **arguments: Any) -> list[str]:
        return self.channel.call(action, **arguments)
