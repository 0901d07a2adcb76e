"""The real state machine and transaction, on a fake clock and network. See stories.py for replaying a seed."""

import collections
import itertools
import json
import logging
import math
import subprocess
import sys

import pytest

from omnictl import record, transaction
from omnictl.ledger import Ledger
from omnictl.replica.adapters import Adapters
from omnictl.replica.attempt import Attempt
from omnictl.replica.machine import Machine
from omnictl.replica.state import State
from omnictl.replica.updates import Updates
from omnictl.transaction import Transaction
from tests.helpers.paths import ROOT
from tests.simulation.faults import FAULTS, VICTIMS
from tests.simulation.kernel import installed
from tests.simulation.search import failure
from tests.simulation.stories import SCENARIOS, run
from tests.simulation.world import LONG, World

SCHEDULES = 3000
SEEDS = range(0, SCHEDULES * LONG, LONG)


@pytest.fixture(autouse=True)
def fakes():
    logging.disable()
    with installed():
        yield
    logging.disable(logging.NOTSET)


def test_guarantees_hold_and_survivors_converge():
    command = [sys.executable, "-m", "tests.simulation.search", str(SCHEDULES), "--long", "--jobs", "2"]
    result = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE).stdout)
    assert result["failures"] == {}
    reached = collections.Counter(result["reached"])
    assert reached["schedules"] == SCHEDULES
    faults = [f"{fault} {victim}" for fault in FAULTS for victim in VICTIMS]
    endings = [f"UPDATE_STATE_{state}" for state in ("COMMITTED", "ABORTED", "FAILED")]
    requests = ["request", "slow request", "endless request", "failed drain", "pause", "sleep"]
    others = ["streamed tensor", "reused id", "direct change", "another run", "lapse", "not ready", "judged"]
    others += ["side by side", "adapter rollback"]
    assert not [event for event in [*faults, *endings, *requests, *others] if reached[event] < 30]


@pytest.mark.parametrize("victim", VICTIMS)
def test_guarantees_hold_with_a_crash_at_every_step(victim):
    for step in itertools.count(10):  # the writer starts in the steps before
        seen = collections.Counter()
        assert failure(0, seen, (step, "kill", victim)) is None, f"step {step}"
        if not seen[f"kill {victim}"]:  # the update was over before this step
            break
    assert step > 50


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_guarantees_hold_in_a_rare_scenario(scenario):
    assert {seed: why for seed in SEEDS[:60] if (why := failure(seed, scenario=scenario))} == {}


def test_a_seed_replays_its_schedule():
    logs = [[], [], []]
    for seed, log in zip([70, 80, 70], logs, strict=True):
        run(World(seed, log))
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


def always_writing(on_engine):
    return lambda machine, what, job, deadline, give_up=None, writes=None: on_engine(
        machine, what, job, deadline, give_up, lambda: True
    )


def deaf_while_starting(need):
    def planted(state, names):
        stale = state.stale
        need(state, names)
        state.stale = stale

    return planted


def content_with_one(require_enough):
    return with_arguments(require_enough, lambda count, _min_replicas, errors: (count, 1, errors))


def without_doubt(end):
    return with_arguments(end, lambda state, attempt, error=None, _doubtful=(): (state, attempt, error))


def of_any_update(remove):
    return with_arguments(remove, lambda state, name, width, _update_ids: (state, name, width, ()))


#: For each bug: the owner and the name of what it replaces, what makes the replacement, and the promise that it breaks.
BUGS = {
    "a half-written model serves": (State, "end", without_doubt, "3: a mixed model"),
    "requests are not drained": (Machine, "drain", lambda _: nothing, "3: no answer spans"),
    "an update lifts a pause": (State, "may_step", lambda _: lambda state: not state.switching(), "3: an update never"),
    "a commit does not hold": (Updates, "_commit", without_hold, "4: none resumes"),
    "a failed prepare is ignored": (transaction, "require_enough", content_with_one, "4: one failed prepare"),
    "a dropped replica serves on": (State, "told", lambda _: nothing, "4: a dropped replica"),
    "a lease never lapses": (State, "lapsed", lambda _: lambda _state: [], "5: leases"),
    "replaced adapters stay loaded": (Adapters, "unload_retired", lambda _: nothing, "5: everything is released"),
    "a retry applies again": (State, "begin", forgetting, "6: an update id applies once"),
    "a version goes back": (record, "version_after", lambda _: lambda *args: args[2] or 1, "6: versions rise"),
    "two writers hold the lease": (State, "require_no_writer", lambda _: nothing, "6: only updates of different"),
    "a reused id is taken for a retry": (Transaction, "check_repeat", lambda _: nothing, "1: success means applied"),
    "some write while others drain": (Transaction, "drain", lambda _: nothing, "4: a failed drain"),
    "one request holds the fleet": (Transaction, "_grace", lambda _: lambda *_: math.inf, "4: a request that does not"),
    "a part lands on an unknown base": (record, "stale_tensors", lambda _: lambda *_: set(), "a ready replica holds"),
    "a connection forgets its fleet": (Ledger, "applied", lambda _: nothing, "6: the fleet's version never falls"),
    "a starting replica loses the news": (State, "need", deaf_while_starting, "a ready replica holds"),
    "a direct change takes out the rest": (Ledger, "_is_whole", lambda _: lambda *_: True, "a replica stays ready"),
    "a dead writer's lease is an error": (Machine, "wait_for_lease", lambda _: nothing, "5: a writer waits"),
    "a read puts weights in doubt": (Machine, "on_engine", always_writing, "5: only a write"),
    "adapters share one lease": (Attempt, "excludes", lambda _: lambda *_: True, "7: adapters do not"),
    "an adapter forgets the one beside it": (Attempt, "rebase", lambda _: nothing, "a ready replica holds"),
    "adapters commit in any order": (Transaction, "take_turn", lambda _: nothing, "6: the fleet's version never falls"),
    "a late removal takes a later adapter": (State, "remove_adapter", of_any_update, "a ready replica holds"),
    "a delta lands on any base": (State, "wrote_last", lambda _: lambda *_: True, "1: a delta lands"),
}


#: The bugs that random schedules hardly ever reach, with the scenario that does.
SCENARIO_FOR = {
    "a connection forgets its fleet": "fleet_restarts",
    "an adapter forgets the one beside it": "racing_adapters",
    "a delta lands on any base": "overwritten_base",
    "adapters commit in any order": "racing_adapters",
    "a late removal takes a later adapter": "late_removal",
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, plant, promise = BUGS[bug]
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    failures = (failure(seed, scenario=SCENARIO_FOR.get(bug)) for seed in SEEDS)
    assert any(why and why.startswith(promise) for why in failures)
