"""Runs a model's loader on meta tensors, and leaves the model as it was."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from omnictl.plan.parameters import Parameters, Slot
from omnictl.plan.recorder import Fill, Recorder, Trace
from omnictl.shim.model import Model

#: A loader's failure names no tensor, so the set is halved until one is left. This bounds that search on a wrong model.
_MOST_RUNS = 200


@dataclasses.dataclass
class Tracing:
    """What the loader did with a set of checkpoint tensors."""

    parameters: Parameters
    #: The layer of each parameter that post-load processing concerns.
    layers: dict[Slot, str]
    traces: dict[str, Trace] = dataclasses.field(default_factory=dict)
    failures: dict[str, Exception] = dataclasses.field(default_factory=dict)
    fills: set[Fill] = dataclasses.field(default_factory=set)
    involved: set[Slot] = dataclasses.field(default_factory=set)


def trace(model: Model, tensors: Mapping[str, torch.Tensor]) -> Tracing:
    """Records what the loader does with `tensors`, of which only the shapes and dtypes are used."""
    processed = model.processed()
    with model.tracing(), torch.no_grad():
        parameters = Parameters([model.module])
        named = zip(parameters.names, parameters.slots, strict=True)
        tracing = Tracing(parameters, {slot: processed[name] for name, slot in named if name in processed})
        before = Assignments(parameters)
        pending = [list(tensors)] if tensors else []
        failure = Exception()
        for _ in range(_MOST_RUNS):
            if not pending:
                break
            names = pending.pop()
            sources = {
                name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="meta") for name in names
            }
            recorder = Recorder(parameters, sources)
            try:
                with recorder:
                    model.load(iter([(name, source.detach()) for name, source in sources.items()]))
            except Exception as exception:
                failure = exception.with_traceback(None)
                if len(names) == 1:
                    tracing.failures[names[0]] = failure
                else:
                    pending += [names[len(names) // 2 :], names[: len(names) // 2]]
                continue
            finally:
                replaced, new_tensors = before.restore()
            recorder.computed(recorder.depends_on(new_tensors))
            tracing.traces |= recorder.traces
            tracing.fills |= recorder.fills
            tracing.involved |= recorder.involved | replaced
        tracing.failures |= {name: failure for names in pending for name in names}
    return tracing


class Assignments:
    """Undoes a loader's assignments to attributes.

    Assignments are not tensor operations, so the recorder cannot suppress them.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._data = [tensor.data for tensor in parameters.tensors]
        self._tables = [
            (module, table, dict(table))
            for _, module in parameters.modules
            for table in (vars(module), module._parameters, module._buffers)
        ]

    def restore(self) -> tuple[set[Slot], list[torch.Tensor]]:
        """Returns the slots that had been assigned to, and the tensors that had been put anywhere."""
        replaced: set[Slot] = set()
        new_tensors = []
        for module, table, saved in self._tables:
            changed = [key for key, value in table.items() if key not in saved or saved[key] is not value]
            if changed or len(table) != len(saved):
                replaced.update(Slot(module, key) for key in changed)
                new_tensors += [table[key] for key in changed if isinstance(table[key], torch.Tensor)]
                for key in table.keys() - saved.keys():
                    del table[key]
                table.update(saved)
        for slot, tensor, data in zip(self._parameters.slots, self._parameters.tensors, self._data, strict=True):
            if (tensor.data_ptr(), tensor.shape, tensor.stride()) != (data.data_ptr(), data.shape, data.stride()):
                replaced.add(slot)
                tensor.data = data
        return replaced, new_tensors
