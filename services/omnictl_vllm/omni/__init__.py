"""omnictl inside vLLM-Omni. Importing this package does not import the engine."""

from __future__ import annotations

import json
import logging
from typing import TYPE_CHECKING

from omnictl.shim.errors import Error, Reason
from omnictl_vllm.omni import compat

if TYPE_CHECKING:
    from omnictl.shim import Replica, Settings


def attach(engine: object, settings: Settings) -> Replica | None:
    # A server that has only diffusion stages hides its engine behind a proxy, but hands out its bound methods.
    omni = getattr(getattr(engine, "shutdown", None), "__self__", None)
    kinds = {kind.__name__ for kind in type(omni).__mro__ if kind.__module__.startswith("vllm_omni.")}
    if not kinds:
        return None
    if "AsyncOmni" not in kinds or "DuplexOmni" in kinds:
        message = f"the requests of a {type(omni).__name__} cannot pass omnictl's gate; use an AsyncOmni"
        raise Error(Reason.UNIMPLEMENTED, message)
    compat.OMNI.admit(compat.FRONT_END)
    from omnictl_vllm.omni.engine import OmniEngine

    return OmniEngine(omni).serve(settings)


def launch(argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]] | None:
    if "--omni" not in argv:
        return None
    return _with_lora_moved(argv), env


def register() -> None:
    """Omni's plugin loader calls this in each of its processes, also where nobody will attach."""
    try:
        from omnictl_vllm.omni import worker

        compat.install(worker.dispatch)
    except Exception as error:
        logging.getLogger("omnictl").warning("omnictl cannot be attached to this vLLM-Omni: %s", error)


def _with_lora_moved(argv: list[str]) -> list[str]:
    """Carries `LORA_FLAGS` past Omni's argument check, inside --additional-config."""
    kept, lora, additional = [], {}, {}
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        kind = compat.LORA_FLAGS.get(flag)
        try:
            if kind is not None:
                lora[flag[2:].replace("-", "_")] = kind is bool or int(value if equals else next(words, ""))
            elif flag == "--additional-config":
                additional = {**json.loads(value if equals else next(words, ""))}
            else:
                kept.append(word)
        except (TypeError, ValueError) as error:
            raise Error(Reason.INVALID_ARGUMENT, f"{flag} has a bad value: {error}") from None
    return [*kept, "--additional-config", json.dumps({**additional, "omnictl": lora})] if lora else argv
