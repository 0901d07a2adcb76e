"""`omnictl.attach` on an `AsyncOmni` whose one diffusion worker is in the caller's process."""

import functools

import pytest

import omnictl
from tests.conformance import AdapterTests, Conformance, Refused, WeightTests, eventually, refusal
from tests.conformance.base import in_background
from tests.conformance.process import DEADLINE
from tests.engines.vllm_omni import checkpoints, cold
from tests.engines.vllm_omni.components import ComponentTests
from tests.engines.vllm_omni.host import Host
from tests.engines.vllm_omni.processes import HostProcess
from tests.engines.vllm_omni.subject import AttachedPainter, attached

PROMPT_CACHE = {"OMNI_DIFFUSION_PROMPT_EMBED_CACHE": "1"}


async def call_workers(host, method):
    await host.omni.collective_rpc(method)


def fail_the_next_sleep(_host):
    """As if the host had no room for the tensors that a level-2 sleep keeps."""
    from omnictl_vllm.omni.sleep import Sleep

    def fail(*_):
        Sleep._save = working
        raise MemoryError

    working, Sleep._save = Sleep._save, fail


class TestOwnPipeline(Conformance, ComponentTests):
    """Stable Diffusion 3, in a user's pipeline class and with a user's worker extension."""

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        painter, model = functools.partial(AttachedPainter, family="sd3"), checkpoints.pipeline("sd3", "a")
        options = {"env": PROMPT_CACHE, "enable_sleep_mode": True, **cold.OPTIONS["sd3"]}
        with attached(painter, tmp_path_factory.mktemp("omni"), model, ["pipeline_name"], **options) as subject:
            yield subject

    def test_the_users_extension_keeps_its_methods(self, fleet):
        assert [result.value for result in fleet.call("pipeline_name")] == ["TintedPipeline"]

    def test_omnis_own_controls_pass_the_replica(self, subject, fleet):
        subject.process.run(Host.call_omni, "pause_generation")
        subject.process.run(Host.call_omni, "sleep", level=1)
        assert subject.status().paused and subject.status().asleep
        subject.process.run(Host.call_omni, "wake_up")
        subject.process.run(Host.call_omni, "resume_generation")
        with refusal("USE_REPLICA", "call sleep on the engine"):
            subject.process.run(call_workers, "sleep")
        subject.check("a")

    def test_a_sleep_that_failed_before_it_freed_anything_can_be_woken(self, subject, fleet):
        subject.process.run(fail_the_next_sleep)
        with refusal("OUT_OF_MEMORY"):
            fleet.sleep(level=2)
        fleet.wake()
        subject.send_other_components(fleet.client)
        fleet.update_weights(subject.tensors("b"))
        subject.check("b")

    def test_a_second_attach_is_refused(self, subject, fleet):
        with refusal("WRONG_STATE", subject.address):
            subject.process.run(Host.attach)
        subject.check("a")


class Repacked(AttachedPainter):
    lacks = frozenset({"sleep", "keep"})
    repacks = True
    replayed_share = 0


class TestRepackedStepwise(WeightTests):
    """Qwen-Image, with layers that are transposed after loading, and scheduled one denoising step at a time."""

    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them

    @pytest.fixture(scope="class")
    def subject(self, tmp_path_factory):
        painter, model = functools.partial(Repacked, family="qwen"), checkpoints.pipeline("qwen", "a")
        with attached(
            painter, tmp_path_factory.mktemp("omni"), model, quantization="repack", step_execution=True
        ) as engine:
            yield engine

    def test_what_the_engine_lacks_is_refused_with_the_way_out(self, subject, fleet):
        with refusal("UNIMPLEMENTED", "drain or abort"):
            fleet.update_weights(subject.tensors("b"), in_flight="keep")
        with refusal("UNIMPLEMENTED", "--enable-sleep-mode"):
            fleet.sleep()
        subject.check("a")


def test_an_engine_outlives_its_replica_and_takes_another(tmp_path):
    painter = functools.partial(AttachedPainter, family="qwen")
    with attached(painter, tmp_path, checkpoints.pipeline("qwen", "a"), env=PROMPT_CACHE) as subject:
        for weights in "cb":
            with omnictl.connect(subject.address, timeout=DEADLINE) as fleet:
                fleet.update_weights(str(checkpoints.pipeline("qwen", weights)))
                fleet.add_lora("policy", subject.peft_model("a", "x"), component="transformer")
                fleet.pause()
            subject.process.run(Host.detach)
            in_background(subject.check, weights).result(DEADLINE)
            with pytest.raises(Refused, match="omnictl was closed"):
                subject.answer("policy")
            subject.address = subject.process.run(Host.attach)
            eventually(subject.ready, "the new replica")


def attach_to_a_synchronous_omni(host, model):
    from vllm_omni import Omni

    omnictl.attach(Omni(model=str(model), dtype="float32", enforce_eager=True), listen="127.0.0.1:0")


def test_a_synchronous_omni_is_refused(tmp_path):
    with HostProcess(tmp_path / "omni.log") as process, refusal("UNIMPLEMENTED", "use an AsyncOmni"):
        process.run(attach_to_a_synchronous_omni, checkpoints.pipeline("qwen", "a"))


def test_an_engine_whose_plugin_list_leaves_ours_out_says_so_and_lives(tmp_path):
    plugins = {"VLLM_PLUGINS": "torch_cpu_vllm,torch_cpu_omni,torch_cpu_omni_models"}
    with HostProcess(tmp_path / "omni.log", plugins) as process:
        process.run(Host.build, checkpoints.pipeline("qwen", "a"))
        with refusal("ENGINE_FAILED", "VLLM_PLUGINS"):
            process.run(Host.attach)
        AttachedPainter("", process, "qwen").check("a")
