"""NCCL, through a non-blocking communicator of our own, which can be aborted while its peers are dead or frozen.

A torch process group cannot: its survivors hang, or its watchdog ends them. The library is the one that torch has
loaded, and ctypes reaches its eight calls, so an engine's environment needs no further package.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import time
from typing import Any

import torch

from omnictl.transport.pair import SENDER, Pair

_OLDEST = 21900
_SUCCESS, _IN_PROGRESS = 0, 7
_UINT8 = 1
#: Environment variables that override what a communicator asks for, and the harm that each does.
_HARMFUL = {"NCCL_COMM_BLOCKING": "a communicator could not be aborted", "NCCL_COMM_ID": "pairs would share one port"}


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """ncclConfig_t as of 2.14. Later releases take it by its size and version, and use defaults for the rest."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
    )


@functools.cache
def _library() -> Any:
    library, pointer, number = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p, ctypes.c_int
    library.ncclCommInitRankConfig.argtypes = pointer, number, _UniqueId, number, pointer
    for function in (library.ncclSend, library.ncclRecv):
        function.argtypes = pointer, ctypes.c_size_t, number, number, pointer, pointer
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def version() -> str:
    """The release of NCCL, which both ends of a pair must share. Empty if there is no NCCL."""
    code = _version_code()
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}" if code else ""


def obstacle(device: torch.device) -> str:
    """Why this process cannot use NCCL from `device`. Empty if it can."""
    if device.type != "cuda" or not torch.version.cuda:
        return f"its tensors are on {device.type if device.type != 'cuda' else 'an AMD GPU'}, not on an NVIDIA GPU"
    if _version_code() < _OLDEST:
        return f"it has {f'NCCL {version()}' if version() else 'no libnccl.so.2'}, and needs 2.19 or later"
    for name, harm in _HARMFUL.items():
        if os.environ.get(name, "0") != "0":
            return f"it has {name} set, so {harm}; unset it"
    return ""


def _version_code() -> int:
    code = ctypes.c_int()
    try:
        _library().ncclGetVersion(ctypes.byref(code))
    except (OSError, AttributeError):
        return 0
    return code.value


class Nccl(Pair):
    name = "nccl"
    #: A GPU may hold a kernel back until an earlier one ends, so processes whose pairs form a circle could each wait
    #: for the next. With one send a process, and chains that all run one way, there is no circle.
    _sending_lock = threading.Lock()

    def __init__(self, rank: int, device: torch.device, host: str) -> None:
        super().__init__(rank, device, host)
        self.sending_lock = self._sending_lock
        self._unique = _UniqueId()
        self._communicator = ctypes.c_void_p()
        #: A communicator takes one call at a time, and none after its abort.
        self._calling = threading.RLock()
        self._stream: Any = None

    def _handshake(self) -> bytes:
        torch.cuda.set_device(self.device)  # for the pair's thread
        self._stream = torch.cuda.Stream(self.device, priority=-1)
        if self.rank != SENDER:
            return b""
        _raise_for(_library().ncclGetUniqueId(ctypes.byref(self._unique)))
        return bytes(self._unique)

    def _connect(self, handshake: bytes) -> None:
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21400, 0)
        unique = self._unique if self.rank == SENDER else _UniqueId.from_buffer_copy(handshake)
        communicator = ctypes.byref(self._communicator)
        self._call("ncclCommInitRankConfig", communicator, 2, unique, self.rank, ctypes.byref(config))

    def _move(self, buffer: torch.Tensor) -> None:
        function, stream, other = "ncclSend" if self.rank == SENDER else "ncclRecv", self._stream, 1 - self.rank
        self._call(function, buffer.data_ptr(), buffer.nbytes, _UINT8, other, self._communicator, stream.cuda_stream)
        done = torch.cuda.Event(blocking=True)
        done.record(stream)
        done.synchronize()  # an abort ends the kernel

    def _call(self, function: str, *arguments: object) -> None:
        """Returns once NCCL's own thread has finished the call; for a transfer, once its kernel is queued."""
        with self._calling:
            if self.ended:
                raise ConnectionAbortedError
            _raise_for(getattr(_library(), function)(*arguments))
        pause = 2e-5
        while self._state() == _IN_PROGRESS:
            time.sleep(pause := min(1.5 * pause, 0.005))

    def _check(self) -> None:
        if self._calling.acquire(blocking=False):
            try:
                self._state()
            finally:
                self._calling.release()

    def _state(self) -> int:
        state = ctypes.c_int()
        with self._calling:
            if self.ended:
                raise ConnectionAbortedError
            if self._communicator:
                _raise_for(_library().ncclCommGetAsyncError(self._communicator, ctypes.byref(state)))
        return _raise_for(state.value)

    def _release(self) -> None:
        """Aborts the communicator, even a healthy one: ncclCommDestroy would wait for the other end."""
        with self._calling:
            communicator, self._communicator = self._communicator, ctypes.c_void_p()
        if communicator:
            torch.cuda.set_device(self.device)
            _library().ncclCommAbort(communicator)
            self._stream.synchronize()


def _raise_for(result: int) -> int:
    if result not in (_SUCCESS, _IN_PROGRESS):
        raise RuntimeError(_library().ncclGetErrorString(result).decode())
    return result
