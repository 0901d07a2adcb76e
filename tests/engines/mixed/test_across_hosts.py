"""vLLM and SGLang, each at two ranks on a host of its own, take a MoE over gloo from trainers on a third."""

import contextlib
import multiprocessing
import os
import signal
import subprocess

import pytest
import torch

import omnictl
from tests import models
from tests.conformance import LanguageSubject, http_ok
from tests.engines.sglang import subject as sglang
from tests.engines.vllm import subject as vllm
from tests.helpers.paths import VENVS
from tests.system.network.actors import TOKEN
from tests.system.network.hosts import DEADLINE, Actor, network
from tests.trainers.parallel import checkpoints
from tests.trainers.sharded.push import sharded

KIND = "moe"


class Site:
    """Runs an engine, and is its user: its HTTP port is on that host's loopback."""

    def launch(self, name, folder, address):
        self._address = address
        ours, env = ("--listen", address), {"OMNICTL_TOKEN": TOKEN}
        if name == "vllm":
            flags = ("--enable-lora", "--max-lora-rank", models.MAX_RANK, "--tensor-parallel-size", 2)
            process, _, url = vllm.launch(folder, models.checkpoint(KIND, "a"), flags, ours, VENVS / name, env)
            self._subject = vllm.Served(address, process, KIND, url)
        else:
            options = {**sglang.CPU, **sglang.ADAPTERS, "lora_target_modules": models.ATTENTION, "tp_size": 2}
            env |= sglang.environment(folder) | sglang.FORK
            self._subject = sglang.launch(folder, KIND, options, env=env, venv=VENVS / name, ours=ours)

    def wait(self):
        self._subject.process.wait_until(lambda: http_ok(self._subject.health_url))

    def answer(self, adapter):
        return tuple(self._subject.answer(adapter))

    def version(self):
        with omnictl.connect(self._address, token=TOKEN) as fleet:
            (replica,) = fleet.status().replicas
        assert replica.ready
        return replica.version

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
        checkpoints.checkpoint(KIND, weights)
    with network(3) as (home, *hosts), contextlib.ExitStack() as stack:
        sites = {f"{host.ipv4}:7700": stack.enter_context(Actor(host, Site)) for host in hosts}
        for name, (address, site) in zip(("vllm", "sglang"), sites.items(), strict=True):
            site.launch(name, tmp_path_factory.mktemp(name), address)
            stack.callback(site.stop)
        for site in sites.values():
            site.start("wait")
            site.result(seconds=500)
        yield home, sites


@pytest.fixture(scope="module")
def job(fleet):
    """Runs a function of tests/trainers/parallel/across_hosts.py on four ranks."""
    (home, sites), (ours, theirs) = fleet, multiprocessing.Pipe()
    program = VENVS / "trainers/bin/python", "-m", "tests.trainers.parallel.across_hosts", theirs.fileno(), *sites
    options = {"pass_fds": [theirs.fileno()], "env": os.environ | {"OMNICTL_TOKEN": TOKEN}, "start_new_session": True}

    def run(name):
        ours.send(name)
        assert ours.poll(3 * DEADLINE), f"{name} did not end"
        assert ours.recv() == "done"

    with subprocess.Popen(home.command(*program), **options) as ranks:
        theirs.close()
        yield run
        with contextlib.suppress(ProcessLookupError):
            os.killpg(ranks.pid, signal.SIGKILL)


def check(sites, reference, adapter=None):
    for site in sites.values():
        tokens, logprobs, _ = site.answer(adapter)
        assert models.logprob_error(reference, models.PROMPT, tokens, logprobs) < LanguageSubject.tolerance


@pytest.mark.timeout(1200)
def test_both_engines_equal_a_cold_load_after_megatron_and_zero_3_and_refuse_bad_shards(fleet, job):
    _, sites = fleet
    job("send_from_megatron")
    check(sites, checkpoints.model(KIND, "b"))
    before = [site.version() for site in sites.values()]
    job("send_bad_shards")
    assert [site.version() for site in sites.values()] == before
    check(sites, checkpoints.model(KIND, "b"))
    job("send_from_zero_3")
    check(sites, checkpoints.model(KIND, "a"))


@pytest.mark.timeout(1200)
def test_both_engines_equal_a_cold_load_after_fsdp2(fleet, tmp_path):
    size, adapter = 3, "y"
    home, sites = fleet

    def on_all(method, *args):
        for rank in ranks:
            rank.start(method, *args)
        reports = [rank.result() for rank in ranks]
        assert reports[0].transport == "gloo"
        assert [report.replicas for report in reports] == [list(sites)] * size

    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Actor(home, Rank, env={"GLOO_SOCKET_IFNAME": "lo"})) for _ in range(size)]
        for number, rank in enumerate(ranks):
            rank.start("join", list(sites), tmp_path, number, size)
        for rank in ranks:
            rank.result()
        on_all("update", "b", None)
        check(sites, models.reference(KIND, "b"))
        on_all("update", "a", 200_000)
        check(sites, models.reference(KIND, "a"))
        on_all("add_lora", adapter)
        check(sites, models.reference(KIND, "a", adapter), "policy")
