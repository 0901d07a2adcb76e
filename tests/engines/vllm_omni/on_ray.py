"""Workers as actors of Omni's Ray executor, and of vLLM's. test_with_ray.py runs this where only loopback exists."""

import itertools
import os
from pathlib import Path
from unittest import mock

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import omnictl
from examples import diffusion_lora
from tests import models
from tests.conformance import (
    METHODS,
    AdapterTests,
    CallTests,
    HttpTests,
    Refused,
    ShortConformance,
    ShutdownTests,
    SleepTests,
    WeightTests,
    eventually,
    http,
    refusal,
)
from tests.conformance.process import DEADLINE
from tests.engines.vllm import subject as vllm
from tests.engines.vllm_omni import checkpoints, cold
from tests.engines.vllm_omni.host import PROMPT, SEED, SIZE, STEPS, Host
from tests.engines.vllm_omni.processes import warm
from tests.engines.vllm_omni.subject import AttachedPainter, ServedPainter, decoded, served
from tests.helpers import ray_isolation
from tests.system.telemetry.collector import Collector


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "run test_with_ray.py, which isolates Ray"
    sizes = {"num_cpus": 1, "num_gpus": 4, "object_store_memory": 100 << 20}  # The GPUs are only logical.
    with (
        mock.patch.dict(os.environ, ray_isolation.with_workers_from(warm())),
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", **sizes) as started,
    ):
        os.environ["RAY_ADDRESS"] = started.address_info["address"]
        yield


def workers_in_actors(kind="RayDiffusionWorkerWrapper"):
    """The processes of the live actors of one class."""
    return {
        actor["Pid"]
        for actor in ray._private.state.actors().values()
        if actor["ActorClassName"] == kind and actor["State"] == "ALIVE"
    }


class TestServer(ShortConformance, HttpTests, CallTests, ShutdownTests):
    """`omnictl launch -- vllm serve --omni`, asked over HTTP, with Qwen-Image split over the actors."""

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        flags = ["--distributed-executor-backend", "ray", "--tensor-parallel-size", 2]
        folder, model = tmp_path_factory.mktemp("omni"), checkpoints.pipeline("qwen", "a")
        with Collector() as collector:
            tracing = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.grpc_endpoint, "OTEL_BSP_SCHEDULE_DELAY": "200"}
            with served(ServedPainter, folder, model, *flags, env=tracing) as subject:
                subject.spans = collector.spans
                yield subject

    def test_the_actors_spans_join_the_trace(self, subject, fleet):
        def ranks_under_the_commit():
            parents = {span.message.span_id for span in subject.spans if span.name == "omnictl.apply"}
            writes = [span for span in subject.spans if span.message.parent_span_id in parents]
            return {span.attributes.get("omnictl.rank") for span in writes}

        fleet.update_weights(subject.tensors("a"))
        eventually(lambda: ranks_under_the_commit() >= {0, 1}, "both actors' spans")

    def test_the_workers_are_rays_actors(self, subject):
        assert {worker.pid for worker in subject.status().workers} == workers_in_actors()

    def test_the_engines_images_follow_the_examples_trainer(self, subject, fleet):
        before = subject.status().header.version
        # The engine has weights "a", so the images agree only if the base is sent.
        steps = list(diffusion_lora.train(checkpoints.pipeline("qwen", "b"), subject.address, subject.url, steps=14))
        for step in steps:
            assert (step.engine - step.trainer).abs().max() < 1 / 255
        for earlier, later in itertools.pairwise(steps[:5]):
            assert (earlier.engine - later.trainer).abs().max() > 2 / 255  # So one step's lag would show.
        first, *_, last = (diffusion_lora.error(step.engine, step.target) for step in steps)
        assert last < 0.8 * first
        status = subject.status()
        assert status.header.version == before + 1
        assert [(lora.name, lora.version) for lora in status.loras] == [("policy", len(steps))]
        subject.check("b")

    def test_the_chat_route_takes_an_adapter_by_name_and_never_drops_it_in_silence(self, subject, fleet):
        def chat(name):
            fields = {"height": SIZE, "width": SIZE, "seed": SEED, "num_inference_steps": STEPS}
            messages = [{"role": "user", "content": PROMPT}]
            body = {"messages": messages, "extra_body": {**fields, "lora": {"name": name}}}
            [part] = http(f"{subject.url}/v1/chat/completions", body)["choices"][0]["message"]["content"]
            return STEPS, decoded(part["image_url"]["url"].partition(",")[2])

        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert subject.matches(chat("policy"), "a", "x")
        with pytest.raises(Refused) as caught:
            chat("misspelt")
        assert caught.value.status == 404

    def test_a_request_scales_an_adapter_for_itself_alone(self, subject, fleet):
        halved = subject.peft_model("a", "x")
        for name, parameter in halved.named_parameters():
            if "lora_B" in name:
                parameter.data /= 2
        fleet.add_lora("half", halved)
        for _ in range(2):
            image = subject.paint_with({"lora": {"name": "half", "scale": 2}, "num_inference_steps": STEPS})
            assert subject.matches((STEPS, image), "a", "x")
            assert not subject.matches(subject.answer("half"), "a", "x")

    def test_omnis_own_adapters_from_disk_work_beside_ours(self, subject, fleet, tmp_path):
        from peft import LoraConfig

        def theirs():
            lora = {"name": "theirs", "path": str(tmp_path), "int_id": 1}
            return STEPS, subject.paint_with({"lora": lora, "num_inference_steps": STEPS})

        config = LoraConfig(r=4, lora_alpha=16, target_modules=["to_q", "to_v"])
        model = models.with_adapter(subject.module("a"), config, seed=2, std=0.2)
        model.save_pretrained(tmp_path)
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        fleet.add_lora("copy", model)
        for _ in range(2):
            assert subject.distance(theirs(), dict([subject.answer("copy")])) <= subject.tolerance
            assert not subject.matches(theirs(), "a")
            subject.check("a", "x", "policy")

    def test_omnis_own_sleep_route_passes_the_replica(self, subject, fleet):
        http(f"{subject.url}/v1/omni/sleep", {"stage_ids": [0], "level": 1})
        assert subject.status().asleep
        http(f"{subject.url}/v1/omni/wakeup", {"stage_ids": [0]})
        subject.check("a")


class TestPlainVllm(CallTests):
    """`omnictl launch -- vllm serve` without Omni, here because it saves starting a second Ray."""

    test_streams = WeightTests.test_a_streamed_update_equals_a_cold_load
    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them
    test_bad_adapters = AdapterTests.test_a_bad_adapter_is_refused_by_name_and_the_old_one_stays
    test_sleep = SleepTests.test_the_colocated_cycle

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        flags = ["--distributed-executor-backend", "ray", "--worker-extension-cls", "tests.engines.vllm.extension.Own"]
        with vllm.start(tmp_path_factory.mktemp("vllm"), ranks=2, flags=flags, env=warm().env) as subject:
            yield subject

    def test_the_workers_are_rays_actors(self, subject):
        assert {worker.pid for worker in subject.status().workers} == workers_in_actors("RayWorkerProc")


class Actor:
    """A `Host` in a Ray actor, as a trainer built on Ray has it."""

    def __init__(self, group):
        inside = PlacementGroupSchedulingStrategy(group)
        self._actor = ray.remote(num_cpus=0, scheduling_strategy=inside)(Host).remote()

    def run(self, function, *args, **kwargs):
        return ray.get(self._actor.run.remote(function, *args, **kwargs), timeout=4 * DEADLINE)


def test_an_engine_in_the_callers_placement_group():
    """With data parallelism, and a token, which Ray's actors would not inherit from the environment."""
    group = ray.util.placement_group([{"GPU": 1}] * 2)
    process = Actor(group)
    options = {"distributed_executor_backend": "ray", "data_parallel_size": 2, "enable_sleep_mode": True}
    process.run(Host.build, checkpoints.pipeline("sd3", "a"), **options, **cold.OPTIONS["sd3"])
    address = process.run(Host.attach, listen="ray://rollout", token="secret", methods=[*METHODS, "placement_group"])
    subject = AttachedPainter(address, process, "sd3")
    with refusal("UNAUTHENTICATED"), omnictl.connect(address, timeout=DEADLINE) as stranger:
        stranger.status()

    with omnictl.connect("ray://rollout", token="secret", timeout=DEADLINE) as fleet:
        fleet.wait_ready()
        assert len({result.value for result in fleet.call("pid")} & workers_in_actors()) == 2
        assert [result.value for result in fleet.call("placement_group")] == [group.id.hex()] * 2
        fleet.add_lora("policy", subject.peft_model("a", "x"), component="transformer")
        subject.check("a", "x", "policy")
        for weights in "ba":
            fleet.sleep(level=2)
            fleet.wake(tags=["weights"])
            fleet.update_weights(str(checkpoints.pipeline("sd3", weights)))
            assert fleet.verify(subject.module(weights), component="transformer").ok
            subject.check(weights)
            subject.check(weights, "x", "policy")
    process.run(Host.end)
