"""The worker's half of a shim."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from omnictl.errors import Error, Reason
from omnictl.shim.engine import Options
from omnictl.shim.packed import PackedAdapter
from omnictl.sources.names import DERIVED

Tensors = Iterable[tuple[str, torch.Tensor]]
#: Parameters' values on the model's device, by the parameter's module and its name in that module.
Filled = Mapping[tuple[torch.nn.Module, str], torch.Tensor]


class LoraPair(NamedTuple):
    """One module's adapter, on the CPU, with every scale folded in: the weight's change is exactly `b @ a`."""

    a: torch.Tensor
    b: torch.Tensor

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weight that this pair changes."""
        return self.b.shape[0], self.a.shape[1]


class Destination(NamedTuple):
    """The layer into which a loader copies a checkpoint tensor, and how many bytes into that layer's parameter."""

    layer: torch.nn.Module
    offset: int


class Model(abc.ABC):
    """One rank's part of one model. Every method runs on the engine's own thread, between steps.

    Tensor names are the checkpoint's, without a component's prefix. Raise to refuse: the worker catches everything.
    """

    #: Owns every parameter and buffer that `load` writes.
    module: torch.nn.Module
    #: True where other stages load the rest of the checkpoint. What the loader skips is then unknown to this model.
    shares_checkpoint = False
    #: Adapters are cast to this before the engine's thread gets them. A rank whose models differ gets float32.
    adapter_dtype = torch.float32
    #: True where a post-load hook may read any parameter. An update must then bring all, and ends in `process_model`.
    hooks_whole_model = False

    @abc.abstractmethod
    def catalog(self) -> Mapping[str, torch.Tensor] | None:
        """The whole tensors of this model's checkpoint, on the meta device, including any that the loader skips.

        With None, the first update that fills every parameter serves as the catalog.
        """

    @abc.abstractmethod
    def load(self, tensors: Tensors) -> None:
        """Runs the engine's own loader on any subset of the checkpoint, with no post-load processing.

        It is traced, with meta tensors and all writes suppressed, to learn where each tensor goes. It then runs on
        random tensors, with the parameters moved to scratch memory, to check the trace.
        """

    def aliases(self) -> Mapping[str, str]:
        """Names that the loader would skip, such as a tied head's, with the name that stands for each."""
        return {}

    def derived(self, name: str) -> bool:
        """Whether a checkpoint may hold `name` though the engine computes it. Such tensors are accepted and skipped."""
        return name.endswith(DERIVED)

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """A context in which `module` shows processed parameters as `load` expects them. Meta tensors will do."""
        return contextlib.nullcontext()

    def processed(self) -> Mapping[str, str]:
        """The parameters that post-load processing reads, repacks or replaces, each with a name for its layer.

        Keys are as in `module.named_parameters()` under `tracing`. An update must bring such a layer whole or
        not at all. When in doubt, list a parameter.
        """
        return {}

    def fillable_layers(self) -> Collection[str]:
        """The layers of `processed` that `process_filled` takes. Any other goes through `reload`, which is slower."""
        return ()

    def planned(self, destinations: Mapping[str, Destination]) -> None:  # noqa: B027
        """Tells where `load` was seen to put each tensor of the catalog that it takes in one plain copy."""

    def check(self, options: Options) -> bool:
        """Raises to refuse an update before any write. True if `options` need every tensor to go through `reload`.

        Unlike the other methods, this one runs on a server thread while the engine steps.
        """
        return False

    def reload(self, tensors: Tensors, layers: Collection[str], options: Options) -> None:
        """Loads `tensors` for real, and runs post-load processing exactly once on each of `layers` that they fill.

        `tensors` are those of `layers`, or some that the loader computes with. All are on the model's device.
        """
        self.load(tensors)

    def process_filled(self, layers: Collection[str], filled: Filled, tensors: Tensors) -> None:
        """Like `reload`, for `layers` in which the worker has already made the loader's copies.

        `filled` has the values of parameters that `tracing` shows on the meta device; any other was written in
        place. `tensors` is a list, usually empty, of those that are still to be loaded.
        """
        raise NotImplementedError

    def process_model(self) -> None:  # noqa: B027
        """Runs the post-load hook of a model with `hooks_whole_model`, after every layer has been processed."""

    def kernel_tensors(self) -> Iterable[torch.Tensor]:
        """The tensors that processing leaves outside a module's own attributes. A rollback restores them too."""
        return ()

    def around_write(self) -> contextlib.AbstractContextManager[object]:
        """A context that is open on every rank during each write, even one that fails at once.

        All ranks process their layers in the same order.
        """
        return contextlib.nullcontext()

    def finish(self, version: int, options: Options) -> None:  # noqa: B027
        """Ends every update, replayed or not: clears this rank's caches and applies `options`."""

    def add_adapter(self, adapter_id: int, pairs: Mapping[str, LoraPair]) -> None:
        """Holds an adapter under a new id until `remove_adapter`, through evictions, updates and sleep.

        Keys are the checkpoint's module names, and ranks may differ by module. Refuse with BAD_ADAPTER, by key and
        before any change, a module that binds to nothing, a wrong shape or too high a rank. Requests keep running.
        Never change `pairs` in place: other replicas may catch up from that memory.
        """
        raise Error(Reason.UNIMPLEMENTED, "this model has no LoRA layers")

    def add_packed_adapter(self, adapter_id: int, adapter: PackedAdapter) -> None:
        """Like `add_adapter`, for a model that can take the values from its own device."""
        self.add_adapter(adapter_id, adapter.unpack(adapter.on_host()))

    def remove_adapter(self, adapter_id: int) -> None:  # noqa: B027
        """Frees an adapter that no request uses any more. An id that it does not hold is ignored."""
