"""What the suite needs to know about one running engine."""

from __future__ import annotations

import abc
import json
import threading
import urllib.error
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import grpc
import torch
from safetensors.torch import load_file

from omnictl.v1 import engine_service_pb2, engine_service_pb2_grpc
from tests import models
from tests.conformance.process import DEADLINE, EngineProcess


class Refused(Exception):
    """The engine's own API turned a request down: 503 if it is not ready, 404 for an unknown adapter."""

    def __init__(self, status: int, message: str = ""):
        super().__init__(status, message)
        self.status = status


class Aborted(Exception):
    """The engine ended a request early."""


_latest = threading.local()


def open_url(url, body=None, headers=None):
    """Posts `body` as JSON, or gets without one. Raises `Refused` for an error status."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=DEADLINE)
    except urllib.error.HTTPError as error:
        raise Refused(error.code, error.read().decode(errors="replace")) from None
    _latest.headers = dict(reply.headers)
    return reply


def last_headers():
    """Of this thread's latest reply."""
    return _latest.headers


def http(url, body=None, headers=None):
    """Like `open_url`, and returns the JSON reply."""
    with open_url(url, body, headers) as reply:
        return json.loads(reply.read() or "null")


def http_ok(url) -> bool:
    try:
        http(url)
    except (Refused, OSError):
        return False
    return True


def channel(address) -> grpc.Channel:
    # Without a pool of its own, a new channel would inherit the back-off of an earlier one that failed.
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])


class Subject(abc.ABC):
    """One engine, started from weights "a".

    Weights are "a" or "b". Adapters are "x", a plain one, or "y", with rsLoRA and ranks and alphas that differ by
    module. The suite expects five outputs: a, b, a with x, a with y, and b with x.
    """

    #: The largest `distance` between two outputs that count as the same.
    tolerance: float
    #: The part of a pipeline that the weights and adapters are for. Their names and files have no prefix for it.
    component = ""
    #: Which of "lora", "sleep", "abort" and "keep" the engine lacks. They must answer UNIMPLEMENTED.
    lacks: frozenset[str] = frozenset()
    #: The ranks over all stages.
    workers = 1
    #: How many adapters the engine keeps ready at once. The suite adds more.
    adapter_slots = 2
    #: The least share of an update's bytes that goes by the replayed plan.
    replayed_share = 0.95
    #: In the names of tensors that fill only part of one of the engine's fused layers.
    fused_part = "q_proj"
    #: Whether post-load processing repacks that layer, so that a part of it must be refused.
    repacks = False
    #: Whether the engine's own responses show the weights' version.
    labels = True
    #: The engine's own health route, if it has one.
    health_url: str | None = None

    def __init__(self, address: str, process: EngineProcess):
        self.address = address
        self.process = process

    @abc.abstractmethod
    def answer(self, adapter: str | None = None):
        """Makes the same request each time, through the engine's own API. Raises `Refused` or `Aborted`.

        `adapter` is the name that the adapter was added under. Several threads call this at once.
        """

    def slow_answer(self, adapter: str | None = None):
        """Like `answer`, for a request of many steps, so that a commit finds it running."""
        return self.answer(adapter)

    @abc.abstractmethod
    def expected(self, weights: str, adapter: str | None = None):
        """What `distance` holds an answer against. It is asked for often, so cache it."""

    @abc.abstractmethod
    def distance(self, answer, expected) -> float:
        """How far a plain or slow answer is from the expected one."""

    def label(self, answer) -> int:
        """The version that an answer shows."""
        return int(answer.version)

    @abc.abstractmethod
    def checkpoint(self, weights: str) -> Path:
        """A folder of safetensors files."""

    @abc.abstractmethod
    def module(self, weights: str) -> torch.nn.Module:
        """A new module, as a trainer holds it."""

    @abc.abstractmethod
    def peft_model(self, weights: str, adapter: str) -> torch.nn.Module:
        """A new PEFT model. `tests.models.with_adapter` makes one of any module."""

    def tensors(self, weights: str) -> dict[str, torch.Tensor]:
        """The checkpoint's tensors, in the engine's dtype, and only those that the engine needs."""
        files = sorted(self.checkpoint(weights).glob("*.safetensors"))
        return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}

    def send_other_components(self, fleet) -> None:  # noqa: B027
        """Sends whatever a level-2 sleep discards besides `component`."""

    def status(self) -> engine_service_pb2.ReplicaStatus:
        with channel(self.address) as connection:
            stub = engine_service_pb2_grpc.EngineServiceStub(connection)
            return stub.GetStatus(engine_service_pb2.GetStatusRequest(), timeout=DEADLINE).replicas[0]

    def ready(self) -> bool:
        """For `EngineProcess.wait_until`."""
        try:
            return self.status().ready and (self.health_url is None or http_ok(self.health_url))
        except grpc.RpcError:
            return False

    def matches(self, answer, weights: str, adapter: str | None = None) -> bool:
        return self.distance(answer, self.expected(weights, adapter)) <= self.tolerance

    def check(self, weights: str, adapter: str | None = None, name: str | None = None):
        """Asserts that a request for the adapter called `name` is answered as `weights` with `adapter` would."""
        answer = self.answer(name)
        distance = self.distance(answer, self.expected(weights, adapter))
        assert distance <= self.tolerance, f"not the answer of weights {weights} with adapter {adapter}"
        return answer


class Completion(NamedTuple):
    """The generated tokens, the log-probability of each, and the version that the response showed."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    version: int | str | None = None


class LanguageSubject(Subject):
    """An engine started from `tests.models.checkpoint(kind, "a")`, judged against transformers and PEFT."""

    #: For fp32. A wrong adapter is off by more than 0.1.
    tolerance = 5e-3
    prompt = models.PROMPT
    answer_tokens = 4
    slow_tokens = 48

    def __init__(self, address: str, process: EngineProcess, kind: str = "llama"):
        super().__init__(address, process)
        self.kind = kind

    @abc.abstractmethod
    def generate(self, prompt: list[int], tokens: int, adapter: str | None) -> Completion:
        """Generates exactly `tokens` tokens, greedily. Raises `Refused`. An aborted request may come back short."""

    def answer(self, adapter=None):
        return self._whole(self.answer_tokens, adapter)

    def slow_answer(self, adapter=None):
        return self._whole(self.slow_tokens, adapter)

    def _whole(self, tokens, adapter):
        completion = self.generate(self.prompt, tokens, adapter)
        if len(completion.tokens) < tokens:
            raise Aborted(f"{len(completion.tokens)} of {tokens} tokens")
        return completion

    def expected(self, weights, adapter=None):
        return models.reference(self.kind, weights, adapter)

    def distance(self, answer, expected):
        return models.logprob_error(expected, self.prompt, answer.tokens, answer.logprobs)

    def checkpoint(self, weights):
        return models.checkpoint(self.kind, weights)

    def module(self, weights):
        return models.model(self.kind, weights)

    def peft_model(self, weights, adapter):
        return models.peft_model(self.kind, weights, adapter)
