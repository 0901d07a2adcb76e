"""The trainer's process: measures each row of a case in turn."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import multiprocessing
import signal
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import memory, remote, tracer
from benchmarks.cases import Case, Row
from benchmarks.floors import FLOORS
from benchmarks.methods import IMPORTS, METHODS, Send, Sides, milliseconds
from benchmarks.remote import Remote
from benchmarks.shapes import COLD, bf16_bytes
from benchmarks.trainer import RANKS, Trainer, shapes_of

Result = dict[str, Any]
#: A slow row runs fewer rounds than were asked for, to stay near this.
_MS_FOR_ROUNDS = 6000


@dataclass(frozen=True)
class Options:
    rounds: int = 5
    #: Seconds for each row, and for the engines' start.
    timeout: float = 300
    profile: bool = False


def main(case: Case, options: Options, folder: Path, to_engine: Connection, parent: Connection) -> None:
    """Says when the engine has started, waits for its turn, and sends each row's result."""
    tracer.install()
    for row in case.rows:
        with contextlib.suppress(ImportError):  # The row will report it.
            importlib.import_module(IMPORTS.get(row.method) or IMPORTS.get(row.source, "omnictl"))
    engine = Remote(to_engine)
    engine.result()
    parent.send("started")
    parent.recv()
    bench = Bench(case, options, folder, engine)
    signal.signal(signal.SIGALRM, _time_out)
    for row in case.rows:
        signal.setitimer(signal.ITIMER_REAL, options.timeout)
        start = time.monotonic()
        try:
            result = bench.measure(row)
        except Exception as error:
            traceback.print_exc()
            result = {"error": repr(error)}
        signal.setitimer(signal.ITIMER_REAL, 0)
        parent.send(result | {"row_seconds": round(time.monotonic() - start, 1)})
    engine("close")


def _time_out(*_: object) -> None:
    raise TimeoutError("the row took longer than --timeout")


class Bench:
    def __init__(self, case: Case, options: Options, folder: Path, engine: Remote) -> None:
        self._case, self._options, self._folder, self._engine = case, options, folder, engine
        self._steps = itertools.count(COLD + 1)
        self._address: str | None = None

    def measure(self, row: Row) -> Result:
        memory.trim()
        case, shapes = self._case, shapes_of(self._case, row)
        device = torch.cuda.get_device_name() if case.device == "cuda" else "cpu"
        result: Result = {"device": device, "tensors": len(shapes), "bytes": bf16_bytes(shapes)}
        if row.method in FLOORS:
            with FLOORS[row.method](case, row, self._engine) as move:
                move()
                return result | {"ms": [milliseconds(move) for _ in range(self._options.rounds)]}
        if case.max_staging_bytes:
            result["budget_and_layer_mib"] = (case.max_staging_bytes + case.shapes.layer_bytes()) >> 20
        others = [self._start_rank(row, rank) for rank in range(1, RANKS)] if row.source == "sharded" else []
        sides = Sides(case, self._engine, Trainer(case, row, self._folder), others, self._folder)
        for other in others:
            other.result()
        try:
            if row.ours:
                result |= self._connect(sides)
            return result | self._rounds(row, sides)
        finally:
            sides.on_every_rank("close")

    def _start_rank(self, row: Row, rank: int) -> Remote:
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        spawn.Process(target=remote.serve, args=(theirs, Trainer, self._case, row, self._folder, rank)).start()
        return Remote(ours)

    def _connect(self, sides: Sides) -> Result:
        """Only the row that attaches has "attach_ms", and its first update is the engine's first."""
        if self._address:
            sides.on_every_rank("connect", self._address)
            return {}
        start = time.perf_counter()
        self._address = self._engine("attach")
        sides.on_every_rank("connect", self._address)
        return {"attach_ms": (time.perf_counter() - start) * 1e3}

    def _rounds(self, row: Row, sides: Sides) -> Result:
        """Every round sends other values. The last sends those that the engine started with, to compare the two."""
        settings = METHODS[row.method](sides)
        result = self._best(sides, settings) if len(settings) > 1 else {"setting": next(iter(settings))}
        send = settings[result["setting"]]

        # Watching memory takes time, so only the first two updates are watched.
        self._step(sides)
        meter = self._meter(sides)
        with meter.watching():
            result["first_ms"] = self._send(row, send)["ms"]
        self._step(sides)
        with meter.watching():
            result["second_ms"] = self._send(row, send)["ms"]
        result["extra_mib"] = {kind: peak >> 20 for kind, peak in meter.peaks.items()}
        other = self._engine("compare_with_cold")

        count = min(self._options.rounds, max(2, int(_MS_FOR_ROUNDS / result["second_ms"])))
        rounds = []
        for left in reversed(range(count)):
            self._step(sides, None if left else COLD)
            rounds.append(self._send(row, send))
        result |= self._verdict(other, self._engine("compare_with_cold"))
        for figure, last in rounds[-1].items():
            result[figure] = [each[figure] for each in rounds] if figure.endswith("ms") else last
        if row.ours and self._options.profile:
            result["profile"] = self._profile(sides, send)
        return result

    def _verdict(self, other: tuple[float, bool], final: tuple[float, bool]) -> Result:
        """Judges the engine's comparisons with its cold load: after other values, and after the same ones."""
        result: Result = {"output_distance": final[0], "output_distance_of_other_values": other[0]}
        # vLLM's GPU kernels for adapters add with atomics, so even a repeated request differs in its last bits.
        allowed = other[0] / 3 if self._case.lora_rank and self._case.device == "cuda" else 0
        if not any(other):
            result["error"] = "other values left the engine as it was after its cold load"
        elif final[1]:
            result["error"] = "the engine's parameters differ from a cold load's"
        elif not final[0] <= allowed:  # also true of NaN
            result["error"] = "the engine's outputs differ from a cold load's"
        return result

    def _best(self, sides: Sides, settings: dict[str, Send]) -> Result:
        """The setting at which a peer does best in two trials."""
        self._step(sides)
        trials = {name: min(milliseconds(send) for _ in range(2)) for name, send in settings.items()}
        return {"setting": min(trials, key=trials.__getitem__), "trials": trials}

    def _step(self, sides: Sides, step: int | None = None) -> None:
        sides.step = next(self._steps) if step is None else step
        sides.on_every_rank("step", sides.step)

    def _send(self, row: Row, send: Send) -> Result:
        start = time.perf_counter()
        figures = send() or {}
        figures.setdefault("ms", (time.perf_counter() - start) * 1e3)
        if row.source == "adapter":
            figures["first_answer_ms"] = milliseconds(self._engine, "answer")
            figures["usual_answer_ms"] = milliseconds(self._engine, "answer")
        return figures

    def _meter(self, sides: Sides) -> memory.MemoryMeter:
        self._engine("trim")
        sides.on_every_rank("trim")
        processes = {"trainer": [sides.trainer.pid()], "engine": self._engine("pids")}
        processes |= {f"trainer-{rank}": [other("pid")] for rank, other in enumerate(sides.others, 1)}
        return memory.MemoryMeter(self._case.device, processes)

    def _profile(self, sides: Sides, send: Send) -> Result:
        """One more update, traced. Gives each process's calls, and one timeline of all longer calls."""
        self._step(sides)
        self._engine("start_trace")
        tracer.start()
        start = time.monotonic()
        try:
            send()
        finally:
            traces = {"trainer": tracer.stop(), **self._engine("stop_trace")}
        spans = sorted((*span, process) for process, trace in traces.items() for span in trace["spans"])
        timeline = [
            f"{(began - start) * 1e3:8.1f} {seconds * 1e3:+8.1f} ms  {process:7} {thread[:20]:20} {function}"
            for began, seconds, thread, function, process in spans
        ]
        return {"calls": {process: trace["calls"] for process, trace in traces.items()}, "timeline": timeline}
