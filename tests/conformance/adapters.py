"""An adapter gives PEFT's numbers, and no way of naming one harms the engine."""

import uuid

import pytest
import torch

import omnictl
from tests.conformance.base import SharedEngine, Traffic, in_background, refusal
from tests.conformance.process import DEADLINE, eventually
from tests.conformance.subject import Refused


def adapter_tensors(subject, adapter):
    """The tensors and the config that PEFT would save."""
    from peft import get_peft_model_state_dict

    model = subject.peft_model("a", adapter)
    return dict(get_peft_model_state_dict(model, save_embedding_layers=False)), model.peft_config["default"]


def add(subject, fleet, name, adapter) -> bool:
    """Adds an adapter. On an engine that takes none, checks the refusal and returns False."""
    if "lora" not in subject.lacks:
        fleet.add_lora(name, subject.peft_model("a", adapter))
        return True
    with refusal("UNIMPLEMENTED"):
        fleet.add_lora(name, subject.peft_model("a", adapter))
    return False


def versions(subject):
    return {lora.name: lora.version for lora in subject.status().loras}


def assert_unknown(request):
    with pytest.raises(Refused) as caught:
        request()
    assert caught.value.status == 404


class AdapterTests(SharedEngine):
    @pytest.mark.parametrize("adapter", ["x", "y"])
    def test_an_adapter_gives_pefts_numbers_and_leaves_the_base_alone(self, subject, fleet, adapter):
        before = subject.status().header.version
        if add(subject, fleet, "policy", adapter):
            assert not subject.matches(subject.check("a", adapter, "policy"), "a")
            assert versions(subject) == {"policy": 1}
        assert subject.status().header.version == before
        subject.check("a")

    def test_every_source_replaces_an_adapter_whose_cache_is_warm(self, subject, fleet, tmp_path):
        if not add(subject, fleet, "policy", "x"):
            return
        subject.check("a", "x", "policy")
        for adapter in "xy":
            subject.peft_model("a", adapter).save_pretrained(tmp_path / adapter)
        tensors, config = adapter_tensors(subject, "y")
        fleet.add_lora("policy", tensors, config=config)
        for tensor in tensors.values():
            tensor.zero_()
        subject.check("a", "y", "policy")
        fleet.add_lora("policy", str(tmp_path / "x"))
        subject.check("a", "x", "policy")
        fleet.add_lora("policy", omnictl.OnEngine(str(tmp_path / "y")))
        subject.check("a", "y", "policy")
        assert versions(subject) == {"policy": 4}

    def test_an_update_id_names_one_adapter_from_any_source(self, subject, fleet, tmp_path):
        if not add(subject, fleet, "policy", "y"):
            return
        models = {adapter: subject.peft_model("a", "x") for adapter in ("first", "other")}
        next(value for name, value in models["other"].named_parameters() if "lora_B" in name).data.add_(1)
        for adapter, model in models.items():
            model.save_pretrained(tmp_path / adapter)
        on_engine = {adapter: omnictl.OnEngine(str(tmp_path / adapter)) for adapter in models}
        for sources in (models, on_engine):
            update_id = uuid.uuid4().hex
            for _ in range(2):
                fleet.add_lora("policy", sources["first"], update_id=update_id)
            with refusal("UPDATE_ID_REUSED"):
                fleet.add_lora("policy", sources["other"], update_id=update_id)
        assert versions(subject) == {"policy": 3}
        subject.check("a", "x", "policy")

    def test_every_answer_is_wholly_old_or_wholly_new_through_twenty_swaps(self, subject, fleet):
        if not add(subject, fleet, "policy", "x"):
            return
        sources = {adapter: adapter_tensors(subject, adapter) for adapter in "xy"}
        with Traffic(lambda: subject.answer("policy")) as traffic:
            for swap, adapter in enumerate("yx" * 10):
                tensors, config = sources[adapter]
                fleet.add_lora("policy", tensors, config=config)
                if swap % 7 == 0:
                    traffic.wait_for_a_new_request()
        assert not traffic.aborted
        found = {tuple(one for one in "xy" if subject.matches(answer, "a", one)) for answer in traffic.answers}
        assert found == {("x",), ("y",)}
        subject.check("a", "x", "policy")

    def test_more_adapters_than_the_engine_has_slots(self, subject, fleet):
        adapters = {f"policy-{i}": "xy"[i % 2] for i in range(subject.adapter_slots + 2)}
        if not all(add(subject, fleet, name, adapter) for name, adapter in adapters.items()):
            return
        assert set(versions(subject)) == set(adapters)
        for name, adapter in adapters.items():
            subject.check("a", adapter, name)
        requests = {name: in_background(subject.answer, name) for name in [*adapters, None]}
        for name, request in requests.items():
            assert subject.matches(request.result(DEADLINE), "a", adapters.get(name))

    def test_a_removed_or_unknown_name_is_refused(self, subject, fleet):
        if not add(subject, fleet, "policy", "x"):
            return
        subject.check("a", "x", "policy")
        fleet.remove_lora("policy")
        assert versions(subject) == {}
        assert_unknown(lambda: subject.answer("policy"))
        assert_unknown(lambda: subject.answer("never-added"))
        subject.check("a")
        add(subject, fleet, "policy", "y")
        subject.check("a", "y", "policy")

    def test_a_running_request_keeps_a_removed_adapter(self, subject, fleet):
        if not add(subject, fleet, "policy", "x"):
            return
        request = in_background(subject.slow_answer, "policy")
        eventually(lambda: subject.status().running_requests or request.done(), "the request to start")
        fleet.remove_lora("policy")
        assert subject.matches(request.result(DEADLINE), "a", "x")
        subject.check("a")

    def test_a_waiting_request_whose_adapter_is_removed_is_refused(self, subject, fleet):
        if not add(subject, fleet, "policy", "x"):
            return
        fleet.pause()
        request = in_background(subject.answer, "policy")
        eventually(lambda: subject.status().waiting_requests == 1, "the request to reach the gate")
        fleet.remove_lora("policy")
        fleet.resume()
        assert_unknown(lambda: request.result(DEADLINE))
        subject.check("a")

    def test_a_bad_adapter_is_refused_by_name_and_the_old_one_stays(self, subject, fleet):
        if not add(subject, fleet, "policy", "y"):
            return
        tensors, config = adapter_tensors(subject, "x")
        a = next(name for name in tensors if name.endswith(".lora_A.weight"))
        b = a.replace("lora_A", "lora_B")
        module = a.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        elsewhere = f"nowhere.{module.rpartition('.')[2]}"
        unbound = {name.replace(module, elsewhere): tensors[name].clone() for name in (a, b)}
        for bad, word in [
            (unbound, elsewhere),
            ({**tensors, **unbound}, elsewhere),
            ({**tensors, b: torch.cat([tensors[b], tensors[b]])}, module),
        ]:
            with refusal("BAD_ADAPTER", word):
                fleet.add_lora("policy", bad, config=config)
        config.use_dora = True
        with refusal("BAD_ADAPTER", "use_dora"):
            fleet.add_lora("policy", tensors, config=config)
        assert versions(subject) == {"policy": 1}
        subject.check("a", "y", "policy")

    def test_adapters_survive_base_updates_and_do_not_hinder_them(self, subject, fleet):
        if not add(subject, fleet, "policy", "x"):
            return
        subject.check("a", "x", "policy")
        fleet.update_weights(omnictl.OnEngine(str(subject.checkpoint("b"))))
        subject.check("b", "x", "policy")
        subject.check("b")
        fleet.update_weights(subject.tensors("a"))
        subject.check("a", "x", "policy")
        fleet.remove_lora("policy")
        fleet.update_weights(subject.tensors("b"))
        subject.check("b")

    def test_a_peft_model_sends_its_base_or_merges_and_stays_as_it_was(self, subject, fleet):
        model = subject.peft_model("b", "x")
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with refusal("INVALID_ARGUMENT", "merge=False"):
            fleet.update_weights(model)
        fleet.update_weights(model, merge=False)
        subject.check("b")
        fleet.update_weights(model, merge=True)
        subject.check("b", "x")
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
