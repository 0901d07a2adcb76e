"""Drives real processes through seeded random calls, mistakes, interrupts and kills, and judges the engines' memory.

For a longer run than the test's: python -m tests.system.random_runs.run FIRST_SEED SEEDS STEPS
"""

import contextlib
import json
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import omnictl
from tests.system.random_runs import processes
from tests.system.random_runs.processes import LAYERS, MISTAKES, Process

REPLICAS = 3
START = (0,) * LAYERS
FORMS = ["module", "mapping", "generator", "file", "engine's file"]
#: Two tensors a bucket, so that a stream is written as it comes.
SMALL_BUDGET = 1 << 16


class Run:
    """An odd seed writes through a gateway, and an even one straight to the replicas."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.history = random.Random(seed), Path(folder), []
        self.addresses = [f"unix:{folder}/replica{index}" for index in range(REPLICAS)]
        self.targets = [f"unix:{folder}/gateway"] if seed % 2 else self.addresses
        self.replicas, self.gateway, self.writer = {}, None, None
        self.stamp = 0
        # The model. A state is a stamp for each layer.
        #: The states that the fleet may be said to hold now. A failure with an unknown outcome adds one.
        self.states = {START}
        #: The states that any request may ever have seen.
        self.whole = {START}
        self.adapters = {None}
        #: Whether the last thing that happened was a success on every replica, so that the next call must work too.
        self.settled = True
        self.version = 0
        self.last_id = None

    def play(self, steps):
        moves = {
            self.update: 5,
            self.update_a_part: 3,
            self.add_adapter: 2,
            self.make_a_mistake: 2,
            self.repeat_an_id: 1,
            self.abandon_a_prepare: 1,
            self.roll_back: 1,
            self.pause_or_sleep: 1,
            self.break_a_generator: 1,
            self.overwrite_the_file: 1,
            self.outlast_the_timeout: 1,
            self.interrupt_the_writer: 2,
            self.kill_in_an_update: 2,
            self.restart: 2,
            self.freeze_a_replica: 0.5,
            self.change_one_replica: 1,
            self.recover: 2,
        }
        try:
            for index in range(REPLICAS):
                self.start(index)
            self.start("gateway")
            self.start("writer")
            self.recover()
            for move in self.random.choices(list(moves), list(moves.values()), k=steps):
                self.history.append(f"--- {move.__name__}")
                move()
                self.check_answers()
            self.recover()
            self.check_answers()
        except BaseException:
            print("\n".join(self.history[-24:]), file=sys.stderr)
            raise
        finally:
            for process in self.running():
                process.kill()

    # Processes and calls

    def running(self):
        return list(filter(None, [self.writer, self.gateway, *self.replicas.values()]))

    def start(self, role):
        self.history.append(f"start {role}")
        if role == "writer":
            self.writer = Process(processes.writer, self.folder, self.targets)
        elif role == "gateway" and self.targets != self.addresses:
            self.gateway = Process(processes.gateway, self.targets[0], self.addresses)
        elif role != "gateway":
            self.replicas[role] = Process(processes.replica, self.addresses[role], self.folder / f"answers{role}")

    def victim(self):
        role = self.random.choice([*range(REPLICAS), "writer", *(["gateway"] if self.gateway else [])])
        return role, {"writer": self.writer, "gateway": self.gateway, **self.replicas}[role]

    def call(self, method, source=None, meanwhile=None, by=None, **options):
        """The call's value, its `omnictl.Error`, or a word for how it was cut short."""
        writer = by or self.writer
        writer.ask(method, source, options)
        if meanwhile:
            time.sleep(self.random.uniform(0, 0.06))
            meanwhile()
        outcome = writer.receive() if writer.alive() else "killed"
        self.history.append(f"{method}({source}, {options}) -> {_brief(outcome)}")
        return outcome

    def must(self, method, source=None, **options):
        outcome = self.call(method, source, **options)
        assert not isinstance(outcome, omnictl.Error), f"{method} failed with nothing in its way: {outcome}"
        return outcome

    def source(self, forms=FORMS, **fields):
        self.stamp += 1
        return {"form": self.random.choice(forms), "stamp": self.stamp, **fields}

    def write(self, source, meanwhile=None, **options):
        """Sends weights, tells the model, and checks what a success promises."""
        layers = source.get("layers", range(LAYERS))
        after = {tuple(source["stamp"] if i in layers else s for i, s in enumerate(state)) for state in self.states}
        self.whole |= after
        if source["form"] == "generator" and self.random.random() < 0.7:
            options["max_staging_bytes"] = SMALL_BUDGET
        if source["form"] in ("module", "mapping") and self.random.random() < 0.3:
            options["delta"] = True
        options.setdefault("in_flight", self.random.choice(["drain", "drain", "abort"]))
        outcome = self.call("update_weights", source, meanwhile, **options)
        if not isinstance(outcome, omnictl.Report):
            self.states |= after
            return outcome
        assert not self.settled or outcome.version > self.version, "the version did not rise"
        self.states, self.version, self.last_id = after, outcome.version, outcome.update_id
        if not meanwhile:
            assert outcome.dropped or len(outcome.replicas) == REPLICAS
            self.check_fleet(outcome.replicas, serving=self.settled)
        return outcome

    # Judges

    def check_answers(self):
        assert all(process.alive() for process in self.running()), "a process has died"
        for path in self.folder.glob("answers*"):
            for version, first, later, second in map(json.loads, path.read_text().split("\n")[:-1]):
                assert (version, first) == (later, second), f"{path.name}: a request saw {first}, then {second}"
                assert tuple(first) in self.whole, f"{path.name}: {first} was served, and nobody sent that"
                assert (version == 0) == (tuple(first) == START), f"{path.name}: {first} was served as {version}"

    def check_fleet(self, reached=None, serving=True):
        """Each replica that was `reached` serves what the fleet holds. Unless `serving`, it may refuse instead."""
        seen = set()
        for index, replica in self.replicas.items():
            if reached is not None and self.addresses[index] not in reached:
                continue
            answer = replica.ask("look", 30 if serving else 0.5)
            self.history.append(f"  replica {index}: {answer}")
            if isinstance(answer, str):
                assert not serving, f"replica {index} does not serve: {answer}"
                continue
            version, state, adapter = answer
            assert state in self.states and version == self.version, f"replica {index} serves {answer}"
            assert adapter in self.adapters, f"replica {index} has the adapter {adapter}, not one of {self.adapters}"
            seen.add(state)
        assert len(seen) <= 1, f"the replicas serve different weights: {seen}"

    @contextlib.contextmanager
    def untouched(self):
        """What happens inside may change no engine's memory, and leaves every replica serving."""
        self.settle()
        before = [replica.ask("memory") for replica in self.replicas.values()]
        yield
        assert [replica.ask("memory") for replica in self.replicas.values()] == before
        self.check_fleet()

    def settle(self):
        if not self.settled:
            self.recover()

    def unsettle(self):
        """With every record of it lost, the fleet is what its replicas say it is."""
        self.settled = False
        self.adapters |= {None}

    # Moves

    def recover(self):
        """Whatever has happened, one whole update and the adapter make every replica serve."""
        self.must("wait_ready", serving=False)
        self.settled = False
        outcome = self.write(source := self.source())
        assert isinstance(outcome, omnictl.Report), f"the fleet does not recover: {outcome}"
        if self.adapters != {None}:
            self.stamp += 1
            self.must("add_lora", self.stamp)
            self.adapters = {self.stamp}
        self.must("wait_ready")
        self.settled = True
        self.check_fleet()
        assert self.must("verify", {**source, "form": "mapping"}).ok

    def update(self):
        outcome = self.write(self.source())
        assert isinstance(outcome, omnictl.Report) or not self.settled, outcome

    def update_a_part(self):
        layers = sorted(self.random.sample(range(LAYERS), self.random.randint(1, LAYERS - 1)))
        outcome = self.write(self.source(FORMS[1:], layers=layers), partial=True, timeout=60 if self.settled else 8)
        assert isinstance(outcome, omnictl.Report) or not self.settled, outcome

    def add_adapter(self):
        self.stamp += 1
        self.adapters.add(self.stamp)
        outcome = self.call("add_lora", self.stamp, timeout=60 if self.settled else 8)
        assert isinstance(outcome, omnictl.Report) or not self.settled, outcome
        if isinstance(outcome, omnictl.Report):
            self.adapters = {self.stamp}
            if self.settled:
                self.check_fleet()

    def make_a_mistake(self):
        reason = self.random.choice(sorted(MISTAKES))
        with self.untouched():
            outcome = self.call("update_weights", self.source(FORMS[1:], mistake=reason))
            assert getattr(outcome, "reason", None) == reason, outcome

    def repeat_an_id(self):
        self.settle()
        self.write(source := self.source(), update_id=f"step-{self.stamp}")
        with self.untouched():
            assert self.must("update_weights", source, update_id=self.last_id).version == self.version
            assert isinstance(self.call("update_weights", self.source(), update_id=self.last_id), omnictl.Error)
            assert isinstance(self.call("add_lora", self.stamp, update_id=self.last_id), omnictl.Error)

    def abandon_a_prepare(self):
        with self.untouched():
            self.must("prepare", self.source())

    def roll_back(self):
        self.settle()
        before = self.states
        assert isinstance(self.write(self.source(), keep_previous=True), omnictl.Report)
        self.states, self.version = before, self.must("rollback").version
        self.check_fleet()

    def pause_or_sleep(self):
        self.settle()
        if self.random.random() < 0.5:
            self.must("pause")
            self.settled = False
            assert isinstance(self.write(self.source()), omnictl.Report)
            self.must("resume")
        else:
            self.must("sleep", level=2)
            self.must("wake")
            self.settled = False
            assert all(isinstance(replica.ask("look", 0.5), str) for replica in self.replicas.values())
            assert isinstance(self.write(self.source()), omnictl.Report)
        self.settled = True
        self.check_fleet()

    def break_a_generator(self):
        source = self.source(["generator"], breaks_at=self.random.randrange(LAYERS))
        assert isinstance(self.call("update_weights", source, max_staging_bytes=SMALL_BUDGET), omnictl.Error)
        self.settled = False

    def overwrite_the_file(self):
        source = self.source(FORMS[3:])
        path = self.folder / f"{self.stamp}.safetensors"
        self.write(source, lambda: path.write_bytes(path.read_bytes()[:1000]))
        self.settled = False

    def outlast_the_timeout(self):
        with self.untouched():
            assert self.random.choice(self.replicas).ask("slow request", 30)
            assert isinstance(self.call("update_weights", self.source(), timeout=1), omnictl.Error)
        assert isinstance(self.write(self.source(), in_flight="abort"), omnictl.Report)

    def interrupt_the_writer(self):
        self.write(self.source(), lambda: self.writer.signal(signal.SIGINT))
        self.settled = False

    def kill_in_an_update(self):
        role, process = self.victim()
        self.write(self.source(), process.kill, timeout=8)
        self.revive(role)

    def restart(self):
        role, process = self.victim()
        process.kill()
        self.revive(role)

    def revive(self, role):
        self.start(role)
        self.unsettle()
        if all(replica.ask("memory") == START for replica in self.replicas.values()):
            self.states.add(START)

    def freeze_a_replica(self):
        self.settle()
        frozen = self.random.choice(self.replicas)
        frozen.signal(signal.SIGSTOP)
        try:
            self.write(self.source(), lambda: None, timeout=3, **self.random.choice([{}, {"min_replicas": 2}]))
        finally:
            frozen.signal(signal.SIGCONT)
        self.settled = False

    def change_one_replica(self):
        """The others go on serving the fleet's weights."""
        self.settle()
        index, source = self.random.randrange(REPLICAS), self.source()
        self.whole.add((self.stamp,) * LAYERS)
        stranger = Process(processes.writer, self.folder, [self.addresses[index]])
        try:
            self.call("update_weights", source, by=stranger)
        finally:
            stranger.kill()
        self.check_fleet([address for address in self.addresses if address != self.addresses[index]])
        self.settled = False


def _brief(outcome):
    if isinstance(outcome, omnictl.Report):
        return f"version {outcome.version} on {len(outcome.replicas)} replicas, dropped {outcome.dropped}"
    return f"{outcome.reason}: {outcome}" if isinstance(outcome, omnictl.Error) else outcome


def run(seed, steps):
    with tempfile.TemporaryDirectory(prefix="omnictl-") as folder:  # a socket's path must be short
        Run(seed, folder).play(steps)


if __name__ == "__main__":
    first, count, steps = map(int, sys.argv[1:])
    failed = []
    for seed in range(first, first + count):
        try:
            run(seed, steps)
        except Exception:
            traceback.print_exc()
            failed.append(seed)
        print(f"seed {seed}: {'FAILED' if seed in failed else 'ok'}", flush=True)
    sys.exit(f"failed seeds: {failed}" if failed else 0)
