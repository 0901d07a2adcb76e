"""The plugin that every scheduler loads."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from omnictl_sglang import compat
from omnictl_sglang.inbox import METHOD, inbox


def register() -> None:
    """The `sglang.srt.plugins` entry. It installs the hooks in every scheduler, since `attach` may come later.

    Until a replica sends its first message, the plugin starts no thread, and only listens at `inbox`.
    """
    if compat.SCHEDULER not in sys.modules:  # A hook imports its target, which a detokenizer has no use for.
        return
    compat.HookRegistry.register(f"{compat.SCHEDULER}.Scheduler.init_ipc_channels", _listen, compat.HookType.AFTER)
    compat.HookRegistry.register(f"{compat.SCHEDULER}.Scheduler.handle_rpc_request", _handle, compat.HookType.AROUND)
    remember_layers()
    compat.HookRegistry.register(compat.WRAP_LAYERS.replace(":", "."), compat.adapt_routers, compat.HookType.BEFORE)


def _listen(_: None, scheduler: Any, port_args: Any) -> None:
    """Gives the socket that the scheduler polls a second address, so that our messages also wake an idle one."""
    import zmq

    socket, place = scheduler.ipc_channels.recv_from_tokenizer, compat.place()
    if isinstance(socket, zmq.Socket) and place.leads:
        with contextlib.suppress(zmq.ZMQError):  # The engine must start whatever happens here.
            socket.bind(inbox(port_args, place.copy))


def _handle(stock: Callable[..., Any], scheduler: Any, request: Any) -> Any:
    """Answers our messages, and returns None for them, since SGLang would send a result to a caller of its own."""
    if request.method != METHOD or not request.rid:
        return stock(scheduler, request)
    from omnictl.shim.replies import reply_of
    from omnictl_sglang.channel import send_reply

    def answer() -> str:
        if not hasattr(scheduler, "omnictl_rank"):
            compat.SGLANG.require(compat.IN_SCHEDULER)
        from omnictl_sglang import rank

        return rank.answer(scheduler, **request.parameters)

    place = compat.place()
    reply = reply_of(place.rank, answer)
    if place.leads:
        send_reply(request.rid, reply)
    return None


@functools.cache
def remember_layers() -> None:
    """Installs the hooks that record a model as it is built. Without them, quantised layers cannot be updated."""

    def after_build(model: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(Exception):  # The engine must start. An update then says what is missing.
            from omnictl_sglang import layers

            layers.remember(model)

    def after_load(_: None, runner: Any, *args: Any, **kwargs: Any) -> None:
        from omnictl.shim.copies import note_loaded

        note_loaded(runner.model)

    compat.HookRegistry.register(compat.BUILD.replace(":", "."), after_build, compat.HookType.AFTER)
    compat.HookRegistry.register(compat.LOAD.replace(":", "."), after_load, compat.HookType.AFTER)
