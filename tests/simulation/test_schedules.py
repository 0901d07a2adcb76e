"""The real state machine and transaction, on a fake clock and network. See world.py for replaying a seed."""

import collections
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from omnictl import transaction
from omnictl.replica.machine import Machine
from omnictl.replica.state import State
from omnictl.replica.updates import Updates
from tests.simulation.kernel import installed
from tests.simulation.search import failure
from tests.simulation.world import FAULTS, VICTIMS, World

SCHEDULES = 10_000
PROCESSES = 2


@pytest.fixture(autouse=True)
def fakes():
    with installed():
        yield


@pytest.mark.timeout(1200)
def test_guarantees_hold_and_survivors_converge():
    command, root = [sys.executable, "-m", "tests.simulation.search"], Path(__file__).parents[2]
    searches = [
        subprocess.Popen([*command, str(first), str(SCHEDULES), str(PROCESSES)], cwd=root, stdout=subprocess.PIPE)
        for first in range(PROCESSES)
    ]
    try:
        results = [json.loads(search.communicate()[0]) for search in searches]
    finally:
        for search in searches:
            search.kill()
    assert [result["failures"] for result in results] == [{}] * PROCESSES
    reached = sum((collections.Counter(result["reached"]) for result in results), collections.Counter())
    assert reached["schedules"] == SCHEDULES
    faults = [f"{fault} {victim}" for fault in FAULTS for victim in VICTIMS]
    endings = [f"UPDATE_STATE_{state}" for state in ("COMMITTED", "ABORTED", "FAILED")]
    assert not [
        it for it in [*faults, *endings, "request", "lapse", "pause", "sleep", "not ready"] if reached[it] < 200
    ]


@pytest.mark.parametrize("victim", VICTIMS)
def test_guarantees_hold_with_a_crash_at_every_step(victim):
    for step in itertools.count(5):
        seen = collections.Counter()
        assert failure(0, seen, (step, "kill", victim)) is None, f"step {step}"
        if not seen[f"kill {victim}"]:  # the update was over before this step
            break
    assert step > 50


def test_a_seed_replays_its_schedule():
    logs = [[], [], []]
    for seed, log in zip([7, 8, 7], logs, strict=True):
        World(seed, log).run()
    assert logs[0] == logs[2] != logs[1]


def nothing(*_args, **_options):
    return None


def with_arguments(method, change):
    return lambda *args: method(*change(*args))


def forgetting(begin):
    def planted(state, *args):
        state._history.clear()
        return begin(state, *args)

    return planted


def without_hold(commit):
    return with_arguments(commit, lambda updates, attempt, _hold, deadline: (updates, attempt, False, deadline))


def content_with_one(require_enough):
    return with_arguments(require_enough, lambda count, _min_replicas, errors: (count, 1, errors))


def without_doubt(end):
    return with_arguments(end, lambda state, attempt, error=None, _doubtful=(): (state, attempt, error))


BUGS = {
    "a half-written model serves": (State, "end", without_doubt, "3: a mixed model"),
    "requests are not drained": (Machine, "drain", lambda _: nothing, "3: no answer spans"),
    "an update lifts a pause": (State, "may_step", lambda _: lambda state: not state.switching(), "3: an update never"),
    "a commit does not hold": (Updates, "_commit", without_hold, "4: none resumes"),
    "a failed prepare is ignored": (transaction, "require_enough", content_with_one, "4: one failed prepare"),
    "a dropped replica serves on": (State, "missed", lambda _: nothing, "4: a dropped replica"),
    "a lease never lapses": (State, "lapsed", lambda _: nothing, "5: leases"),
    "replaced adapters stay loaded": (Updates, "unload_retired", lambda _: nothing, "5: everything is released"),
    "a retry applies again": (State, "begin", forgetting, "6: an update id applies once"),
    "a version goes back": (State, "_version_for", lambda _: lambda *args: args[2] or 1, "6: versions rise"),
    "two writers hold the lease": (State, "require_no_writer", lambda _: nothing, ""),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, plant, promise = BUGS[bug]
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    assert any((why := failure(seed)) and why.startswith(promise) for seed in range(SCHEDULES))
