"""What an update asks of the owner of its tensors, whatever kind of source they come from."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence

import torch

from omnictl import manifest as manifests
from omnictl.errors import Error, Reason, listing
from omnictl.v1.types_pb2 import TensorSpec


@dataclasses.dataclass
class Requirements:
    """What the replicas require of a manifest's tensors."""

    #: Empty unless the replicas have planned the whole manifest.
    fingerprint: bytes = b""
    #: The wire dtypes that the engines expect: a row for each distinct answer.
    wanted: tuple[tuple[int, ...], ...] = ()
    #: Whether every replica can take a delta of each tensor.
    patchable: Sequence[bool] = ()


class Manifest:
    """A source's names, dtypes and shapes."""

    def __init__(self, specs: Sequence[TensorSpec], component: str, *, whole: bool = True) -> None:
        """Without `whole`, `specs` has only the first tensors of a stream."""
        self.specs = specs
        self.whole = whole
        self.fingerprint = manifests.fingerprint(specs, component) if whole else b""


class Transfer(abc.ABC):
    """One update's tensors on their way to the workers. The methods come in the order in which they are called."""

    #: Where the tensors are. Pinned host memory counts as the current GPU's.
    device: torch.device
    #: Whether the tensors can be read again, for workers that a first try did not know of.
    repeatable = True
    #: Whether to cast the tensors to the engines' dtypes on the way. `start` sets it, and all owners must agree.
    casts = False

    @abc.abstractmethod
    def start(self) -> Manifest:
        """Returns the manifest to plan. A stream stages its first buckets to find out."""

    @abc.abstractmethod
    def stage(self, requirements: Requirements) -> None:
        """Checks the values, and offers as many as the budget holds, while the engines still generate."""

    def check_unchanged(self, *, thoroughly: bool) -> None:  # noqa: B027
        """Raises SOURCE_CHANGED if the tensors are no longer what was checked. `thoroughly` reads them again."""

    @abc.abstractmethod
    def finish(self) -> None:
        """Offers the rest, as fast as the workers take it."""

    @abc.abstractmethod
    def digests(self) -> bytes:
        """Returns the digests that seal the transfer.

        A stream that no worker listens to is read to its end for them.
        """

    @abc.abstractmethod
    def content(self, *, read_on: bool) -> tuple[Sequence[TensorSpec], bytes] | None:
        """Returns the whole manifest with its digests.

        For a stream that has not ended it returns None, or with `read_on` reads the rest.
        """

    def applied(self, update_id: str) -> None:  # noqa: B027
        """Notes that the update has succeeded."""

    def close(self) -> None:  # noqa: B027
        """Lets go of the source and the staging memory at once, and not when the garbage is next collected."""


def device_of(tensor: torch.Tensor) -> torch.device:
    """Returns a tensor's device, or for pinned host memory the current GPU, which can read it."""
    return torch.device("cuda", torch.cuda.current_device()) if tensor.is_cpu and tensor.is_pinned() else tensor.device


def check_tensor(name: str, tensor: object) -> None:
    """Refuses anything but a dense tensor that has its values in memory."""
    if not isinstance(tensor, torch.Tensor):
        raise Error(Reason.INVALID_ARGUMENT, f"{name} is a {type(tensor).__name__}, not a tensor; leave it out")
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error(Reason.INVALID_ARGUMENT, f"{name} ({type(tensor).__name__}) is not a dense tensor; convert it")
    if tensor.is_conj() or tensor.is_neg():
        raise Error(Reason.INVALID_ARGUMENT, f"{name} is a lazy view; call resolve_conj() and resolve_neg() on it")
    if tensor.numel() and (tensor.is_meta or not tensor.untyped_storage().nbytes()):
        raise Error(Reason.INVALID_ARGUMENT, f"{name} has no memory: it is meta, offloaded or freed; load it first")


def changed(names: Sequence[str]) -> Error:
    return Error(
        Reason.SOURCE_CHANGED,
        f"{listing(names)} moved or changed during the update; leave the source alone until the update has returned, "
        "or send a copy",
    )
