"""vLLM and SGLang, each at two ranks on a host of its own, take updates over gloo from trainers on a third."""

import contextlib
import os
from pathlib import Path

import pytest
import torch

import omnictl
from tests import models
from tests.conformance import LanguageSubject, http_ok
from tests.network.actors import TOKEN
from tests.network.hosts import DEADLINE, Actor, network
from tests.sglang import subject as sglang
from tests.sharded.push import sharded
from tests.vllm import subject as vllm

KIND = "llama"
VENVS = Path(os.environ.get("OMNICTL_TEST_VENVS", ".venvs")).resolve()


class Site:
    """Runs an engine, and is its user: its HTTP port is on that host's loopback."""

    def launch(self, name, folder, address):
        ours, env = ("--listen", address), {"OMNICTL_TOKEN": TOKEN}
        if name == "vllm":
            flags = ("--enable-lora", "--max-lora-rank", models.MAX_RANK, "--tensor-parallel-size", 2)
            process, _, url = vllm.launch(folder, models.checkpoint(KIND, "a"), flags, ours, VENVS / name, env)
            self._subject = vllm.Served(address, process, KIND, url)
        else:
            options, env = {**sglang.CPU, **sglang.ADAPTERS, "tp_size": 2}, {**sglang.environment(folder), **env}
            self._subject = sglang.launch(folder, KIND, options, env=env, venv=VENVS / name, ours=ours)

    def wait(self):
        self._subject.process.wait_until(lambda: http_ok(self._subject.health_url))

    def answer(self, adapter):
        return tuple(self._subject.answer(adapter))

    def stop(self):
        self._subject.process.stop()


class Rank:
    """One of an FSDP2 job's."""

    def join(self, addresses, folder, rank, size):
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        self._fleet = omnictl.connect(*addresses, token=TOKEN, timeout=DEADLINE)
        self._fleet.wait_ready()

    def update(self, weights, budget):
        return self._fleet.update_weights(sharded(models.model(KIND, weights)), max_staging_bytes=budget)

    def add_lora(self, adapter):
        return self._fleet.add_lora("policy", sharded(models.peft_model(KIND, "a", adapter)))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The trainers' host, and each engine's site by its address."""
    for weights in "ab":
        models.checkpoint(KIND, weights)
    with network(3) as (home, *hosts), contextlib.ExitStack() as stack:
        sites = {f"{host.ipv4}:7700": stack.enter_context(Actor(host, Site)) for host in hosts}
        for name, (address, site) in zip(("vllm", "sglang"), sites.items(), strict=True):
            site.launch(name, tmp_path_factory.mktemp(name), address)
            stack.callback(site.stop)
        for site in sites.values():
            site.start("wait")
            site.result(seconds=500)
        yield home, sites


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("size", "adapter"), [(2, "y"), (3, "x")])
def test_both_engines_answer_as_a_cold_load_would(fleet, tmp_path, size, adapter):
    home, sites = fleet

    def on_all(method, *args):
        for rank in ranks:
            rank.start(method, *args)
        reports = [rank.result() for rank in ranks]
        assert reports[0].transport == "gloo"
        assert [report.replicas for report in reports] == [list(sites)] * size

    def check(weights, adapter=None):
        for site in sites.values():
            tokens, logprobs, _ = site.answer(adapter and "policy")
            reference = models.reference(KIND, weights, adapter)
            assert models.logprob_error(reference, models.PROMPT, tokens, logprobs) < LanguageSubject.tolerance

    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Actor(home, Rank, env={"GLOO_SOCKET_IFNAME": "lo"})) for _ in range(size)]
        for number, rank in enumerate(ranks):
            rank.start("join", list(sites), tmp_path, number, size)
        for rank in ranks:
            rank.result()
        on_all("update", "b", None)
        check("b")
        on_all("update", "a", 200_000)
        check("a")
        on_all("add_lora", adapter)
        check("a", adapter)
