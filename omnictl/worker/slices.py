"""Tells owners on other hosts which boxes of each tensor this rank reads, so that they send no others."""

from __future__ import annotations

import collections
import hashlib
import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from omnictl.internal.v1 import remote_pb2 as pb
from omnictl.plan.plan import Plan
from omnictl.plan.routes import Route, boxes_of
from omnictl.tensors.boxes import Box, Shape
from omnictl.transport.payloads import key_of


class SliceTable:
    """The slices that a rank reads, made anew when its plan has learnt something. Any thread may ask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made_for: object = None
        self._message = pb.Slices()

    def of(self, plan: Plan) -> pb.Slices:
        with self._lock:
            state = id(plan), set(plan.remembered()), [(model.changes, len(model.by_name)) for model in plan.models]
            if state != self._made_for:
                self._message = _table(plan)
                self._made_for = state
            return self._message


def _table(plan: Plan) -> pb.Slices:
    known = {(name, shape): routes for name, shape, routes in _known(plan)}
    choices: dict[int, tuple[Box, ...]] = {}
    read = total = 0
    for (name, shape), routes in known.items():
        size = math.prod(shape)
        boxes = _boxes(routes, shape)
        part = sum(box.size for box in boxes)
        read, total = read + part, total + size
        if part < size:
            choices[key_of(name, shape)] = boxes
    if not choices:
        return pb.Slices()
    keys = sorted(choices)
    numbering: dict[tuple[Box, ...], int] = {}
    message = pb.Slices(keys=np.array(keys, "<u8").tobytes())
    message.choices.extend(numbering.setdefault(choices[key], len(numbering)) for key in keys)
    for boxes in numbering:
        message.boxes.add(numbers=[number for box in boxes for number in (*box.origin, *box.extent)])
    message.id = int.from_bytes(hashlib.sha256(message.SerializeToString()).digest()[:8], "little") | 1
    message.share = read / total
    return message


def _known(plan: Plan) -> Iterator[tuple[str, Shape, Sequence[Route]]]:
    """The tensors that all models of a component have in their catalogs, and those of the planned manifests."""
    catalogs = collections.defaultdict(list)
    for model in plan.models:
        routes = dict(model.by_name) if model.catalogued else {}
        routes |= {alias: routes[name] for alias, name in model.aliases.items() if name in routes}
        catalogs[model.prefix].append(routes)
    named = tuple(catalogs.keys() - {""})
    for prefix, (first, *others) in catalogs.items():
        for name, route in first.items():
            if all(name in other for other in others) and (prefix or not name.startswith(named)):
                yield prefix + name, route.shape, [route, *(other[name] for other in others)]
    for manifest in plan.remembered().values():
        yield from zip(manifest.names, manifest.shapes, manifest.routes, strict=True)


def _boxes(routes: Sequence[Route], shape: Shape) -> tuple[Box, ...]:
    taking = [route for route in routes if route.taken]
    if not all(route.replayed for route in taking):
        return (Box.whole(shape),)
    return taking[0].boxes if len(taking) == 1 else boxes_of(taking, shape)
