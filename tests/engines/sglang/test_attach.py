"""`omnictl.attach` on an `sglang.Engine` at one rank, with a tied head."""

import pytest

import omnictl
from tests.conformance import Refused, ServingTests, SleepTests
from tests.conformance.base import listens
from tests.engines.sglang.subject import FORK, completion, hosted


class TestAttached(ServingTests):
    test_sleep = SleepTests.test_the_colocated_cycle

    @staticmethod
    def launch(folder):
        return hosted(folder, "tied", env=FORK)

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, started):
        started.process.wait_until(started.built)
        started.host("attach")
        return started

    def test_the_generating_thread_can_update_between_two_calls(self, subject, fleet):
        arguments = {"path": str(subject.checkpoint("b")), "body": subject.body()}
        before, after = map(completion, subject.host("update_between_calls", **arguments))
        assert subject.matches(before, "a") and subject.matches(after, "b")

    def test_a_stream_passes_the_gate_and_leaves_it(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert subject.matches(completion(subject.host("stream", **subject.body(lora_path="policy"))), "a", "x")
        assert subject.status().running_requests == 0

    def test_a_request_with_a_stand_in_for_its_http_request_passes_the_gate(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        reply = subject.host("generate_for_grpc", **subject.body(lora_path="policy"))
        assert subject.matches(completion(reply), "a", "x")

    def test_a_tied_head_may_be_sent_or_left_out(self, subject, fleet):
        tensors = subject.tensors("b")
        fleet.update_weights({**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"]})
        subject.check("b")

    def test_the_engines_own_control_calls_pass_the_replica_and_its_rpc_still_works(self, subject, fleet, tmp_path):
        subject.host("call", method="update_weights_from_disk", model_path=str(subject.checkpoint("b")))
        assert subject.label(subject.check("b")) == fleet.history()[-1].version
        fleet.update_weights(subject.tensors("a"))
        with pytest.raises(Refused, match=r"USE_REPLICA.*no storage backend"):
            subject.host("attach_storage")
        subject.host("rpc", method="save_sharded_model", path=str(tmp_path), pattern=None, max_size=None)
        assert list(tmp_path.glob("*.safetensors"))
        with pytest.raises(Refused, match=r"WRONG_STATE.*already"):
            subject.host("attach")
        subject.check("a")

    def test_closing_hands_the_engine_back_and_a_new_replica_starts_afresh(self, subject):
        with omnictl.connect(subject.address) as fleet:
            fleet.add_lora("policy", subject.peft_model("a", "x"))
        subject.check("a", "x", "policy")
        subject.host("detach")
        assert not listens(subject.address)
        subject.check("a")
        subject.host("call", method="begin_weight_update")
        subject.host("call", method="end_weight_update")

        with pytest.raises(Refused, match=r"cannot listen.*in use"):
            subject.host("attach", listen=subject.url.removeprefix("http://"))
        with pytest.raises(Refused, match=r"UNIMPLEMENTED.*table of unfinished requests"):
            subject.host("attach_where_requests_are_kept_another_way")
        with pytest.raises(Refused, match=r"WRONG_STATE.*call continue_generation"):
            subject.host("attach_while_paused")
        subject.host("call", method="release_memory_occupation", tags=["kv_cache"])
        with pytest.raises(Refused, match=r"WRONG_STATE.*call resume_memory_occupation"):
            subject.host("attach")
        subject.host("call", method="resume_memory_occupation", tags=["kv_cache"])
        subject.check("a")
        arguments = {"path": str(subject.checkpoint("b")), "body": subject.body(300)}
        earlier, later = map(completion, subject.host("attach_while_generating", **arguments))
        assert subject.matches(earlier, "a") and subject.matches(later, "b")
        with omnictl.connect(subject.address) as fleet:
            fleet.update_weights(subject.tensors("a"))
            fleet.add_lora("policy", subject.peft_model("a", "y"))
            subject.check("a", "y", "policy")
            fleet.remove_lora("policy")

    @pytest.mark.ends_engine
    def test_an_engine_that_has_shut_down_is_refused(self, subject):
        with pytest.raises(Refused, match=r"WRONG_STATE.*one that is running"):
            subject.host("attach_after_shutdown")


class TestWithoutThePlugin:
    @staticmethod
    def launch(folder):
        return hosted(folder, env={"SGLANG_PLUGINS": "testcpu", **FORK})

    def test_attach_says_how_to_load_it_and_the_engine_goes_on(self, started):
        started.process.wait_until(started.built)
        with pytest.raises(Refused, match="If SGLANG_PLUGINS is set, add omnictl"):
            started.host("attach")
        started.check("a")
