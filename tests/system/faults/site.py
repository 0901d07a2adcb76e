"""A trainer, a gateway, an embedded replica and a replica of two ranks behind a relay, each a process of its own."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import omnictl
from tests.helpers.forks import forks
from tests.system.faults import actors

PATIENCE = 150


def eventually(look, what):
    """The first true value."""
    end = time.monotonic() + PATIENCE
    while True:
        with contextlib.suppress(omnictl.Error):
            if value := look():
                return value
        assert time.monotonic() < end, f"after {PATIENCE} s, still not {what}"
        time.sleep(0.2)


def in_process(function):
    """What `function` returns in a fresh process."""
    with ProcessPoolExecutor(1, forks) as pool:
        return pool.submit(function).result()


def _act(environment, actor, *args):
    os.environ.update(environment)
    actor(*args)


class Site:
    def __init__(self, environment=lambda role: {}):
        self.folder = Path(tempfile.mkdtemp(prefix="omnictl-"))  # a socket's path must be short
        self.processes = {}
        self._environment = environment
        self._started = []

    def __enter__(self):
        try:
            self.start("embedded", actors.embedded, self.folder, {"listen": self.address("embedded")})
            self.start_sharded()
            self.start("relay", actors.relay, str(self.folder / "relay"), str(self.folder / "replica"))
            self.start_gateway()
            self.start_trainer()
            eventually(
                lambda: [replica.ready for replica in self.status("gateway")] == [True, True], "two ready replicas"
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill(*self._started)
        shutil.rmtree(self.folder)

    def address(self, role):
        return f"unix:{self.folder}/{role}"

    def start(self, role, actor, *args):
        process = forks.Process(target=_act, args=(self._environment(role), actor, *args), daemon=True)
        process.start()
        self.processes[role] = process
        self._started.append(process)

    def start_sharded(self, **settings):
        ends = [forks.Pipe() for _ in range(actors.RANKS)]
        for rank, (_, end) in enumerate(ends):
            self.start(f"rank{rank}", actors.worker, self.folder, rank, end)
        settings["listen"] = self.address("replica")
        self.start("replica", actors.sharded, self.folder, [end for end, _ in ends], settings)
        for pair in ends:
            for end in pair:
                end.close()

    def start_gateway(self):
        targets = [self.address("embedded"), self.address("relay")]
        self.start("gateway", actors.gateway, targets, {"listen": self.address("gateway")})

    def start_trainer(self):
        self._trainer, end = forks.Pipe()
        self.start("trainer", actors.trainer, self.folder, self.address("gateway"), end)
        end.close()

    @staticmethod
    def kill(*processes):
        for process in processes:
            process.kill()
        for process in processes:
            process.join()

    def send(self, version, streamed=False):
        self._trainer.send((version, streamed))

    def outcome(self):
        """None if the update that was sent has succeeded, else its reason and message."""
        assert self._trainer.poll(PATIENCE), "the trainer hangs"
        return self._trainer.recv()

    def update(self, version):
        self.send(version)
        return self.outcome()

    def status(self, role):
        with omnictl.connect(self.address(role), timeout=20) as fleet:
            return fleet.status().replicas

    def answers(self, name="*"):
        """For each process that has served, its answers in order."""
        logs = [path.read_text().split("\n")[:-1] for path in self.folder.glob(f"answers-{name}-*")]
        return [[json.loads(line) for line in log] for log in logs]

    def wait_for_answers(self, version):
        for name in ("embedded", "sharded"):
            eventually(
                lambda name=name: any(log and log[-1][0] == version for log in self.answers(name)),
                f"an answer of version {version} from the {name} replica",
            )
