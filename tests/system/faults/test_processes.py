"""SIGKILL, SIGSTOP and a partition in each phase of an update, while requests flow."""

import itertools
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.system.faults.site import Site, eventually

PHASES = ("prepare", "transfer", "apply", "hold")
#: To stop the relay is to cut the network between the gateway and one replica.
FAULTS = [*itertools.product(["SIGSTOP", "SIGKILL"], ["trainer", "gateway", "replica", "rank1"]), ("SIGSTOP", "relay")]
CASES = [(fault, victim, phase) for fault, victim in FAULTS for phase in PHASES]
#: The cases mostly wait for a keepalive or a lease, so they run side by side.
AT_ONCE = 9


@pytest.fixture(scope="module")
def runs(request):
    chosen = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {case: pool.submit(survive, *case) for case in chosen}
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_no_answer_mixes_versions_and_the_fleet_recovers(case, runs):
    runs[case].result()


def survive(fault, victim, phase):
    with Site() as site:
        version = succeed(site, 1)
        site.wait_for_answers(version)

        process, plan = site.processes[victim], site.folder / "plan"
        plan.write_text(json.dumps([process.pid, getattr(signal, fault)]))
        plan.rename(site.folder / f"strike-{phase}")
        site.send(version + 1, streamed=phase == "transfer")
        eventually((site.folder / "struck").exists, f"in the {phase} phase")
        if victim != "trainer":
            check_outcome(site.outcome(), victim, phase)
        # The bystander gets on without the victim: it serves one version or says that it cannot.
        bystander = eventually(lambda: at_rest(site, "embedded"), "free of the lease")
        assert bystander.ready or "again" in bystander.not_ready
        if phase == "prepare" and bystander.version == version:
            assert bystander.ready

        mend(site, fault, victim)
        site.wait_for_answers(succeed(site, version + 2))
        for log in site.answers():
            assert [answer for answer in log if answer[1] != [answer[0]]] == []
            assert log == sorted(log)

        site.kill(site.processes["trainer"])
        for role in ("embedded", "rank0", "rank1"):
            maps = Path(f"/proc/{site.processes[role].pid}/maps")
            eventually(lambda maps=maps: "memfd:omnictl" not in maps.read_text(), "rid of the trainers' memory")


def check_outcome(outcome, victim, phase):
    """Once its last rank has written, an update may succeed in spite of the fault."""
    assert outcome or phase in ("apply", "hold")
    if outcome:
        reason, message = outcome
        assert reason != "INTERNAL", message
        places = {"gateway": ["/gateway"], "rank1": ["rank 1", "/relay"]}.get(victim, ["/relay", "/replica"])
        assert any(place in message for place in places), message


def at_rest(site, role):
    [status] = site.status(role)
    return None if status.message.active_update_id else status


def mend(site, fault, victim):
    if fault == "SIGSTOP":
        os.kill(site.processes[victim].pid, signal.SIGCONT)
        if victim == "trainer":
            site.outcome()
    elif victim in ("replica", "rank1"):
        site.kill(*(site.processes[role] for role in ("replica", "rank0", "rank1")))
        site.start_sharded(wait_for_gateway=True)
    else:
        site.processes[victim].join()
        site.start_gateway() if victim == "gateway" else site.start_trainer()


def succeed(site, first):
    """Sends version after version until one is applied, as a lease or a connection may still have to end."""
    versions, outcomes = itertools.count(first), []

    def attempt():
        outcomes.append(site.update(version := next(versions)))
        return outcomes[-1] is None and version

    try:
        return eventually(attempt, "updated")
    finally:
        assert not [outcome for outcome in outcomes if outcome and outcome[0] == "INTERNAL"]
