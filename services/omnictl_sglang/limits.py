"""The settings of SGLang under which omnictl could not keep its guarantees."""

from __future__ import annotations

from collections.abc import Callable

from omnictl.shim.errors import Error, Reason

GATE = "omnictl's gate would not see every request"
STEP = "its ranks would not take a command at the same step"
CACHE = "its cache could outlive the weights"

#: Each flag, with the value at which it is off, and what stands against any other.
FLAGS = {
    "--tokenizer-worker-num": (1, GATE),
    "--disaggregation-mode": ("null", GATE),
    "--grpc-mode": (False, GATE),
    "--smg-grpc-mode": (False, GATE),
    "--encoder-only": (False, GATE),
    "--enable-dp-attention-local-control-broadcast": (False, STEP),
    "--pp-size": (1, STEP),
    "--enable-eplb": (False, "its experts would move between ranks"),
    "--elastic-ep-backend": (None, "its set of ranks would change"),
    "--hicache-storage-backend": (None, CACHE),
    "--radix-cache-backend": (None, CACHE),
    "--enable-lmcache": (False, CACHE),
    "--enable-flexkv": (False, CACHE),
    "--enable-unified-cache-external-linker": (False, CACHE),
}


def check(setting: Callable[[str], object]) -> None:
    """Refuses an unsupported setting. `setting` gives a value by its name in `ServerArgs`."""
    for flag, (off, why) in FLAGS.items():
        if (setting(flag[2:].replace("-", "_")) or off) != off:
            raise unsupported(flag, why)


def unsupported(what: str, why: str) -> Error:
    return Error(Reason.UNIMPLEMENTED, f"start SGLang without {what}, with which {why}")
