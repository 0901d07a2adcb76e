"""Helper threads, asyncio tasks and generators each get their own request's adapter and version."""

import asyncio
import contextlib
import contextvars
import threading

import pytest

import omnictl
import omnictl_torch.server
from tests.conformance import eventually, refusal
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.engines.embedded.pair import Pair, add_adapter, updating, wait_for, weights


@pytest.fixture
def served(serve):
    module = Pair()
    module.server, fleet = serve(module)
    add_adapter(fleet, "one", 1)
    add_adapter(fleet, "two", 2)
    return module, module.server, fleet


def test_a_helper_thread_runs_with_its_steps_adapter(served):
    module, server, _ = served
    for adapter, expected in (("one", 1), (None, 0), ("two", 2)):
        with server.step(adapter):
            assert in_background(module.read).result(DEADLINE) == [expected, 0]


def test_a_helper_thread_never_guesses_between_two_adapters(served):
    module, server, _ = served
    entered, done = threading.Event(), threading.Event()

    def other():
        with server.step():
            entered.set()
            done.wait(DEADLINE)

    in_background(other)
    assert entered.wait(DEADLINE)
    with server.step("two"):
        with refusal("WRONG_STATE", "copy_context"):
            in_background(module.read).result(DEADLINE)
        assert in_background(contextvars.copy_context().run, module.read).result(DEADLINE) == [2, 0]
    done.set()


@pytest.mark.parametrize("resume", [next, lambda tokens: in_background(next, tokens).result(DEADLINE)])
def test_generators_that_take_turns_keep_their_own_adapters(served, resume):
    module, server, fleet = served

    def tokens(adapter):
        with server.request(adapter):
            while True:
                yield module.read_in_a_step()[0]

    def in_one_step(adapter):
        with server.step(adapter):
            while True:
                yield module.read()[0]

    streams = [stream(adapter) for stream in (tokens, in_one_step) for adapter in ("one", None, "two")]
    assert [resume(stream) for stream in streams * 2] == [1, 0, 2] * 4
    for stream in streams:
        stream.close()
    fleet.update_weights(weights(1), timeout=10)


def test_a_request_may_be_opened_by_the_users_own_context_manager(served):
    module, server, _ = served

    @contextlib.contextmanager
    def policy():
        with server.request("two"):
            yield

    with policy(), server.request():
        assert module.read_in_a_step() == [2, 0]


@contextlib.contextmanager
def clients(request, count=3):
    """Keeps requests overlapping on one event loop. Yields the list of their answers and errors."""
    outcomes, stop = [], threading.Event()

    async def client(index):
        await asyncio.sleep(0.01 * index)
        while not stop.is_set():
            try:
                outcomes.append(await request())
            except omnictl.Error as error:
                outcomes.append(error.reason)
                await asyncio.sleep(0.001)

    async def main():
        await asyncio.gather(*map(client, range(count)))

    running = in_background(asyncio.run, main())
    try:
        eventually(lambda: len(outcomes) > count, "the first requests")
        yield outcomes
    finally:
        stop.set()
        running.result(DEADLINE)


def test_overlapping_asyncio_requests_drain_and_see_one_version(served):
    module, server, fleet = served

    async def request():
        seen = set()
        async with server.request("one"):
            for _ in range(5):
                async with server.step() as version:
                    seen.add((version, *await asyncio.to_thread(module.read)))
                await asyncio.sleep(0.005)
        return seen

    with clients(request) as outcomes:
        for value in (1, 2, 3):
            fleet.update_weights(weights(value), timeout=20)
    assert all(seen in [{(value, value + 1, value)} for value in range(4)] for seen in outcomes)


def test_requests_that_would_block_their_event_loop_are_refused_and_the_drain_ends(served, monkeypatch):
    module, server, fleet = served
    monkeypatch.setattr(omnictl_torch.server, "PASSING_SECONDS", 0.1)

    async def request():
        seen = set()
        with server.request():
            for _ in range(5):
                seen.add(module.read_in_a_step()[0])
                await asyncio.sleep(0.005)
        return seen

    with clients(request) as outcomes:
        for value in (1, 2):
            fleet.update_weights(weights(value), timeout=20)
    assert all(outcome in ("BUSY", {0}, {1}, {2}) for outcome in outcomes)


def test_a_task_that_is_cancelled_while_it_waits_holds_nothing(served):
    module, server, fleet = served

    async def wait():
        async with server.step():
            pass

    fleet.pause()
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(wait(), 0.05))
    fleet.resume()
    fleet.update_weights(weights(1), timeout=10)
    assert module.read_in_a_step() == [1, 1]


def test_a_task_that_outlives_the_request_that_started_it_is_still_drained(served):
    module, server, fleet = served

    async def child(commit):
        async with server.request():
            await asyncio.sleep(0)
            commit.append(in_background(fleet.update_weights, weights(1)))
            wait_for(server, updating)
            return module.read_in_a_step()

    async def main(commit):
        async with server.request():
            task = asyncio.create_task(child(commit))
            await asyncio.sleep(0)
        return await task

    commit = []
    assert asyncio.run(main(commit)) == [0, 0]
    commit[0].result(DEADLINE)
