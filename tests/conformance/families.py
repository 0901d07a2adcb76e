"""What must hold for every model family: however weights arrive, the engine ends up as a cold start of them."""

import re
import zlib

import torch

import omnictl
from tests import models
from tests.conformance.process import DEADLINE
from tests.helpers import families

HELD = f"{__name__}:held"
#: Tensors that come from no weight: adapter slots, caches and scratch memory.
_NOT_WEIGHTS = re.compile(r"lora|cache|workspace|_buffer|inv_freq|cos_sin")


def held(worker):
    """In a vLLM worker or an SGLang scheduler: a checksum of each floating-point tensor that its modules hold."""
    model = worker.get_model() if hasattr(worker, "get_model") else worker.tp_worker.model_runner.model
    sums = {}
    for prefix, module in model.named_modules():
        for key, tensor in {**vars(module), **module._buffers, **module._parameters}.items():
            is_values = isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.numel() > 1
            if is_values and not _NOT_WEIGHTS.search(key) and not hasattr(module, "base_layer"):
                name = f"{prefix}.{key}".replace(".base_layer", "")
                sums[name] = zlib.crc32(tensor.detach().cpu().contiguous().view(torch.uint8).numpy())
    return sums


def assert_every_way_equals_a_cold_start(subject, fleet, observe, cold, device="cpu"):
    """`cold` has what `observe()` gives for an engine that has started from "a", and from "b"."""

    def module(weights):
        return subject.module(weights).to(device)

    def stream(weights):
        budget = max(sum(tensor.nbytes for tensor in subject.tensors(weights).values()) // 8, 4096)
        fleet.update_weights(iter(module(weights).state_dict().items()), max_staging_bytes=budget)

    def rollback(weights):
        fleet.update_weights(module(weights))
        fleet.update_weights(module("a" if weights == "b" else "b"), keep_previous=True)
        fleet.rollback()

    def after_sleep(weights):
        fleet.sleep(level=2)
        fleet.wake(tags=["weights"])
        fleet.update_weights(module(weights))
        fleet.wake()

    ways = {
        "module": lambda weights: fleet.update_weights(module(weights)),
        "state_dict": lambda weights: fleet.update_weights(module(weights).state_dict()),
        "stream": stream,
        "files": lambda weights: fleet.update_weights(
            omnictl.OnEngine(str(subject.checkpoint(weights))), transport="auto"
        ),
        "rollback": rollback,
        **({} if "sleep" in subject.lacks else {"sleep": after_sleep}),
    }
    assert cold["a"] != cold["b"]
    for way, send in ways.items():
        for weights in "ba":
            send(weights)
            assert observe() == cold[weights], f"after {way} of {weights}"


class FamilySubject:
    """A mixin that turns a language engine's subject into one of `tests.helpers.families`, named by `kind`."""

    prompt = families.PROMPT
    dtype = torch.float32

    def checkpoint(self, weights):
        return families.checkpoint(self.kind, weights, self.dtype)

    def module(self, weights):
        return families.module(self.kind, weights, self.dtype)

    def connect(self):
        return omnictl.connect(self.address, timeout=DEADLINE)

    def holds(self, fleet):
        return fleet.call("held")[0].value

    def assert_follows_by_its_tensors(self):
        """With one engine. Nothing can stay old unnoticed, since weights "b" must change every tensor held."""
        with self.connect() as fleet:
            cold = {"a": self.holds(fleet)}
            fleet.update_weights(self.tensors("b"))
            cold["b"] = self.holds(fleet)
            assert [name for name in cold["a"] if cold["a"][name] == cold["b"][name]] == []
            assert_every_way_equals_a_cold_start(self, fleet, lambda: self.holds(fleet), cold)

    def assert_holds_an_adapter(self):
        """For an engine that cannot answer. It refuses an adapter of which any module binds to nothing."""
        adapted = families.peft_model(self.kind, "a", self.dtype)
        with self.connect() as fleet:
            fleet.add_lora("policy", adapted)
            assert fleet.verify(adapted, lora="policy").ok

    def assert_takes_an_adapter(self, tolerance):
        """It is judged by PEFT's own numbers, after an update of its base."""
        with self.connect() as fleet:
            fleet.add_lora("policy", families.peft_model(self.kind, "a", self.dtype))
            fleet.update_weights(self.tensors("b"))
            tokens, logprobs, _ = self.generate(self.prompt[:6], 2, "policy")
        judge = families.peft_model(self.kind, "b")
        error = models.logprob_error(judge, self.prompt[:6], tokens, logprobs)
        with judge.disable_adapter():
            assert error < tolerance and 2 * error < models.logprob_error(judge, self.prompt[:6], tokens, logprobs)
