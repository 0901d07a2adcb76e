"""The rollout object in each of verl-omni's workers.

Once the base is in place, the worker sends adapters past `update_weights`: it has `_execute_method` start a receiver,
and then writes them to the socket at `zmq_handle`. This class provides both, so that socket ends in this process.
"""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Iterable
from typing import Any

import torch
import zmq
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver

from omnictl.errors import Error, Reason
from omnictl_verl import colocated

#: The sender is in this process and already has its tensors, so it is silent for this long only if it has failed.
_PATIENCE_MS = 60_000


class Rollout(colocated.Rollout):
    #: The sender's other way is CUDA IPC, which a process cannot use with itself.
    use_shm = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.zmq_handle = _new_handle()

    async def _send(
        self, pairs: Iterable[tuple[str, torch.Tensor]], budget: int, peft_config: dict[str, Any] | None, has_base: bool
    ) -> None:
        pipeline = await self.server_handle.endpoint_for.remote(peft_config if has_base else None)
        # Of an adapter's frozen base, verl-omni gathers only the blocks. The engine has read the rest itself.
        pipeline.send(await self._connection(), pairs, budget, partial=bool(peft_config))

    async def _execute_method(self, method: str, non_block: bool, kwargs: dict[str, Any]) -> Awaitable[None]:
        """Starts a receiver for an adapter.

        The worker awaits the result after it has sent everything, and only then does the replica hear of the adapter.
        """
        if method != "update_weights_from_ipc" or not non_block:
            message = f"this verl-omni calls {method} in a way that omnictl does not know; see docs/verl-omni.md"
            raise Error(Reason.UNIMPLEMENTED, message)
        # The worker has read the handle by now. ZeroMQ frees a name some time after its socket is closed.
        receiver = _Receiver(self.zmq_handle, torch.device("cpu"), use_shm=True)
        self.zmq_handle = _new_handle()
        # Not `to_thread`, which starts only when the loop next runs, and the sender blocks the loop.
        received = asyncio.get_running_loop().run_in_executor(None, receiver.tensors, self.rollout_rank == 0)

        async def update() -> None:
            config, is_adapter = kwargs["peft_config"], kwargs["base_sync_done"]
            await self.update_weights(await received, peft_config=config, base_sync_done=is_adapter)

        return update()


class _Receiver(BucketedWeightReceiver):
    _ended = False

    def tensors(self, keep: bool) -> list[tuple[str, torch.Tensor]]:
        kept: list[tuple[str, torch.Tensor]] = []

        def take(bucket: list[tuple[str, torch.Tensor]], is_last: bool) -> None:
            self._ended = is_last
            if keep:  # The bucket is a view of memory that the sender fills again.
                kept.extend((name, tensor.clone()) for name, tensor in bucket)

        self.receive_weights(take)
        return kept

    def _init_socket(self) -> None:
        super()._init_socket()
        self.socket.setsockopt(zmq.RCVTIMEO, _PATIENCE_MS)

    def _cleanup(self) -> None:
        """Answers the sender to its end even after a failure here, since it waits for each answer without a timeout."""
        self.buffer = None
        with self.socket:
            while self.socket.poll(0, zmq.POLLOUT):
                self.socket.send(b"")
                if not self._ended:
                    self._ended = self.socket.recv_pyobj()["is_last"]
        if self.shm is not None:
            with contextlib.suppress(BufferError):  # A failure's traceback holds a view of it.
                self.shm.close()


def _new_handle() -> str:
    return f"inproc://omnictl-{uuid.uuid4().hex}"
