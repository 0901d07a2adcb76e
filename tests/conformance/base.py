"""The fixtures and checks that all parts of the suite share."""

from __future__ import annotations

import contextlib
import functools
import threading
from concurrent.futures import Future

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import omnictl
from tests.conformance.process import DEADLINE, eventually
from tests.conformance.subject import Aborted, Refused, channel, http_ok


@contextlib.contextmanager
def refusal(reason, *words):
    """Expects an error with this reason, whose message holds each of `words`."""
    with pytest.raises(omnictl.Error) as caught:
        yield
    assert caught.value.reason == reason, caught.value
    for word in words:
        assert word in str(caught.value)


def in_background(function, *args, **kwargs) -> Future:
    """On a daemon thread, so that a failed test does not wait for it."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def healthy(address, service="") -> bool:
    with channel(address) as connection:
        reply = health_pb2_grpc.HealthStub(connection).Check(
            health_pb2.HealthCheckRequest(service=service), timeout=DEADLINE
        )
    return reply.status == health_pb2.HealthCheckResponse.SERVING


def listens(address) -> bool:
    try:
        healthy(address, "liveness")
    except grpc.RpcError as error:
        return error.code() != grpc.StatusCode.UNAVAILABLE
    return True


def assert_not_serving(subject):
    assert not subject.status().ready
    assert not healthy(subject.address)
    assert healthy(subject.address, "liveness")
    assert subject.health_url is None or not http_ok(subject.health_url)
    with pytest.raises(Refused) as caught:
        subject.answer()
    assert caught.value.status == 503


class Traffic:
    """Repeats `request` on several threads while it is open. Any failure but an abort fails the test."""

    def __init__(self, request, threads=2):
        self.answers = []
        self.aborted = []
        self._stop = threading.Event()
        self._threads = [in_background(self._repeat, request) for _ in range(threads)]

    def _repeat(self, request):
        while not self._stop.is_set():
            try:
                self.answers.append(request())
            except Aborted as error:
                self.aborted.append(error)

    def wait_for_a_new_request(self):
        """Waits for the answer to a request that was made after this call."""
        count = len(self.answers) + len(self._threads)

        def answered():
            for thread in self._threads:
                if thread.done():
                    thread.result()
            return len(self.answers) > count

        eventually(answered, "an answer")

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        self._stop.set()
        if not failed:
            for thread in self._threads:
                thread.result(DEADLINE)


class Fleet:
    """The client, with the subject's component and a transport filled in."""

    def __init__(self, client, component, transport="auto"):
        self.client = client
        self._component, self._transport = component, transport

    def __getattr__(self, name):
        defaults = {}
        if self._component and name in ("update_weights", "prepare", "add_lora", "verify"):
            defaults["component"] = self._component
        if name in ("update_weights", "add_lora"):
            defaults["transport"] = self._transport
        method = getattr(self.client, name)
        return functools.partial(method, **defaults) if defaults else method


class SharedEngine:
    """Each test finds the engine serving weights "a" with no adapters, whatever the one before it did."""

    @pytest.fixture
    def fleet(self, subject):
        assert subject.process.alive, f"the engine is gone; {subject.process.log} ends:\n{subject.process.tail()}"
        with omnictl.connect(subject.address, timeout=DEADLINE) as client:
            fleet = Fleet(client, subject.component)
            before = subject.status().header
            yield fleet
            print(subject.process.tail())  # Shown only with a failure.
            if subject.process.alive:
                _restore(subject, fleet, before)


def _restore(subject, fleet, before):
    status = subject.status()
    if status.asleep:
        fleet.wake()
    if status.paused:
        fleet.resume()
    for lora in status.loras:
        fleet.remove_lora(lora.name)
    if status.doubtful_count:
        subject.send_other_components(fleet.client)
    if status.doubtful_count or status.header != before:
        fleet.update_weights(subject.tensors("a"))
