"""What keeps a large fleet's update cheap, counted in calls, bytes and threads."""

import collections
import contextlib
import pathlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import omnictl
from omnictl.deadline import Deadline
from omnictl.rpc.channel import Channel
from omnictl.threads import SharedAnswers
from omnictl.transport import gloo, network
from tests.conformance.process import eventually
from tests.helpers.toy import Toy, assert_holds, random_like


@pytest.fixture
def requests(monkeypatch):
    """The requests of the calls that this process starts, by method."""
    seen, start = collections.defaultdict(list), Channel.start

    def recording(channel, method, request, seconds):
        seen[method].append(request)
        return start(channel, method, request, seconds)

    monkeypatch.setattr(Channel, "start", recording)
    return seen


def test_a_relayed_payload_stays_small_though_one_rank_reads_its_whole_bucket(requests, monkeypatch):
    monkeypatch.setitem(network._RELAYED_PAYLOAD, "cpu", (1024, 1024))
    specs = {
        "rows": ((16, 128), torch.float32, 0),
        "long_rows": ((2, 1, 1021), torch.float32, 0),
        "columns": ((33, 31), torch.bfloat16, 1),
        "norm": ((5,), torch.float32),
    }
    with Toy(specs, 2) as one, Toy(specs, 2) as other, omnictl.connect(one.address, other.address) as fleet:
        for seed, budget in enumerate((None, 12 << 10)):
            source = random_like(specs, seed)
            fleet.update_weights(source, transport="gloo", max_staging_bytes=budget)
            for toy in (one, other):
                assert_holds(toy.address, specs, source)
    assert 1024 <= max(request.payload.size for request in requests["Relay"]) < 1536


def test_one_call_tells_a_worker_of_all_staged_buckets(requests, monkeypatch):
    monkeypatch.setitem(network.LARGEST_BUCKET, "cpu", 256)
    specs = {"weight": ((32, 64), torch.float32)}
    source = random_like(specs, 0)
    with Toy(specs) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(source, transport="gloo")
        assert_holds(toy.address, specs, source)
    buckets = [sum(frame.HasField("bucket") for frame in request.frames) for request in requests["PostFrames"]]
    assert [count for count in buckets if count] == [32]


def gloo_threads():
    names = []
    for path in pathlib.Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(path.read_text().strip())
    return names.count("gloo_tcp_loop")


def test_many_gloo_pairs_share_a_few_threads_and_the_end_of_one_costs_no_other():
    deadline, before = Deadline(60), gloo_threads()
    with contextlib.ExitStack() as stack:
        pairs = []
        for _ in range(2 * gloo._MOST_DEVICES):
            ends = [gloo.Gloo(rank, torch.device("cpu"), "127.0.0.1") for rank in range(2)]
            handshakes = [stack.enter_context(contextlib.closing(end)).handshake(deadline) for end in ends]
            for end in ends:
                end.connect(handshakes[1 - end.rank])
            pairs.append(ends)
        assert 0 < gloo_threads() <= before + gloo._MOST_DEVICES
        for sender, receiver in pairs[::3]:
            receiver.wait_until_connected(deadline)
            assert sender.close()
        with ThreadPoolExecutor(1) as sending:
            for number, (sender, receiver) in enumerate(pairs):
                if not sender.ended:
                    received = torch.zeros(100, dtype=torch.uint8)
                    sent = sending.submit(sender.move, torch.full_like(received, number), deadline)
                    receiver.move(received, deadline)
                    sent.result()
                    assert received.eq(number).all()


def test_ranks_that_list_the_weights_at_once_share_a_listing_that_began_after_they_asked():
    answers, begun, may_end = SharedAnswers(), [], threading.Event()
    arrived = threading.Semaphore(0)

    class Announcing(Deadline):
        def left(self):
            arrived.release()
            return super().left()

    def work_out():
        begun.append(None)
        assert may_end.wait(60)
        return len(begun)

    with ThreadPoolExecutor(21) as ranks:
        first = ranks.submit(answers.get, "", work_out, Deadline(60))
        eventually(lambda: begun, "the first listing to begin")
        others = [ranks.submit(answers.get, "", work_out, Announcing(60)) for _ in range(20)]
        assert all(arrived.acquire(timeout=60) for _ in others)
        with pytest.raises(omnictl.Error, match="timed out"):
            answers.get("", work_out, Deadline(0))
        may_end.set()
    assert first.result() == 1 and {other.result() for other in others} == {2}
    assert answers.get("", work_out, Deadline(60)) == 3
