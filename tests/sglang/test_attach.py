"""`omnictl.attach` on an `sglang.Engine` at one rank, with a tied head."""

import pytest

import omnictl
from tests.conformance import Conformance, Refused, http
from tests.conformance.base import listens
from tests.sglang.subject import attached, completion


class TestAttached(Conformance):
    @staticmethod
    def launch(folder):
        return attached(folder, "tied")

    def test_the_generating_thread_can_update_between_two_calls(self, subject, fleet):
        arguments = {"path": str(subject.checkpoint("b")), "body": subject.body()}
        before, after = map(completion, http(f"{subject.url}/update_between_calls", arguments))
        assert subject.matches(before, "a") and subject.matches(after, "b")

    def test_a_stream_passes_the_gate_and_leaves_it(self, subject, fleet):
        fleet.add_lora("policy", subject.peft_model("a", "x"))
        assert subject.matches(completion(http(f"{subject.url}/stream", subject.body(lora_path="policy"))), "a", "x")
        assert subject.status().running_requests == 0

    def test_a_tied_head_may_be_sent_or_left_out(self, subject, fleet):
        tensors = subject.tensors("b")
        fleet.update_weights({**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"]})
        subject.check("b")

    def test_the_engines_own_control_calls_point_to_ours_and_its_rpc_still_works(self, subject, fleet):
        with pytest.raises(Refused, match=r"USE_REPLICA.*omnictl sleep"):
            http(f"{subject.url}/call", {"method": "release_memory_occupation"})
        http(f"{subject.url}/rpc", {"method": "flush_cache"})
        with pytest.raises(Refused, match=r"WRONG_STATE.*already"):
            http(f"{subject.url}/attach", {})
        subject.check("a")

    def test_closing_hands_the_engine_back_and_a_new_replica_starts_afresh(self, subject):
        with omnictl.connect(subject.address) as fleet:
            fleet.add_lora("policy", subject.peft_model("a", "x"))
        subject.check("a", "x", "policy")
        http(f"{subject.url}/detach", {})
        assert not listens(subject.address)
        subject.check("a")
        http(f"{subject.url}/call", {"method": "begin_weight_update"})
        http(f"{subject.url}/call", {"method": "end_weight_update"})

        with pytest.raises(Refused, match=r"did not load the plugin.*SGLang 0\.5\.22"):
            http(f"{subject.url}/attach_without_the_plugin", {})
        arguments = {"path": str(subject.checkpoint("b")), "body": subject.body(300)}
        earlier, later = map(completion, http(f"{subject.url}/attach_while_generating", arguments))
        assert subject.matches(earlier, "a") and subject.matches(later, "b")
        with omnictl.connect(subject.address) as fleet:
            fleet.update_weights(subject.tensors("a"))
            fleet.add_lora("policy", subject.peft_model("a", "y"))
            subject.check("a", "y", "policy")
            fleet.remove_lora("policy")
