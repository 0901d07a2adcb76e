import contextlib
import json
import os
from typing import NamedTuple

import pytest

import omnictl
from omnictl.cli import main
from tests.system.cli.policy import Policy


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()[1:]]


class Engine:
    def __init__(self, stack, **settings):
        self.module = Policy(0)
        settings = {"listen": "127.0.0.1:0", "methods": ["answer", "echo", "blob", "fail"], **settings}
        self.server = stack.enter_context(omnictl.serve(self.module, **settings))
        self.address = self.server.address

    def answer(self, adapter=None):
        with self.server.step(adapter):
            return self.module.answer()


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OMNICTL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: Engine(stack, **settings)


@pytest.fixture
def engine(start, monkeypatch):
    """The engine that $OMNICTL_TO names."""
    engine = start()
    monkeypatch.setenv("OMNICTL_TO", engine.address)
    return engine


@pytest.fixture
def run(capsys):
    """Runs a command in this process, and asserts its exit status."""

    def run(*words, status=0):
        capsys.readouterr()
        outcome = Outcome(main([str(word) for word in words]), *capsys.readouterr())
        assert outcome.status == status, outcome
        return outcome

    return run


@pytest.fixture
def refused(run):
    """Runs a command that must fail with one line, and returns that line."""

    def refused(reason, *words):
        [line] = run(*words, status=1).err.splitlines()
        assert line.startswith("omnictl: ") and line.endswith(f"[{reason}]"), line
        return line

    return refused
