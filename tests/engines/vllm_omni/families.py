"""What must hold for each family of diffusion models, on any device."""

import numpy as np
import torch

import omnictl
from tests.conformance.base import Fleet, assert_not_serving
from tests.conformance.families import assert_every_way_equals_a_cold_start
from tests.conformance.process import DEADLINE
from tests.engines.vllm_omni import checkpoints
from tests.engines.vllm_omni.host import Host
from tests.engines.vllm_omni.subject import AttachedPainter


class Family(AttachedPainter):
    """It starts `process` from each of `starts` in turn, to know what they paint, and attaches to the last."""

    def __init__(self, process, family, dtype=torch.float32, device="cpu", starts="ba", **options):
        super().__init__("", process, family)
        self.dtype, self.device, self.cold = dtype, device, {}
        options["dtype"] = str(dtype).removeprefix("torch.")
        for weights in starts:
            process.run(Host.end)
            process.run(Host.build, self.checkpoint(weights).parent, enable_sleep_mode=weights == "a", **options)
            self.cold[weights] = self.pixels().tolist()
        self.address = process.run(Host.attach)

    def checkpoint(self, weights):
        return checkpoints.pipeline(self.family, weights, dtype=self.dtype) / "transformer"

    def module(self, weights):
        return super().module(weights).to(self.dtype)

    def pixels(self, adapter=None):
        picture = self.paint(2, adapter)
        return picture.astype(float) * (1 if picture.dtype == np.uint8 else 255)

    def assert_follows(self, transport="auto", rounding=1, std=checkpoints.ADAPTER_STD):
        """An adapter may differ from its merge by `rounding`, of 255, and is twice as near to it as the base is."""
        with omnictl.connect(self.address, timeout=DEADLINE) as client:
            fleet = Fleet(client, "transformer", transport)
            fleet.wait_ready()
            if "b" not in self.cold:  # Then only weights "a" are judged by a cold start.
                fleet.update_weights(self.module("b").to(self.device))
                self.cold["b"] = self.pixels().tolist()
            adapted = checkpoints.peft_model(self.family, "a", "x", std).to(self.device)
            fleet.add_lora("policy", adapted)
            # Only the transformer is ever sent, so a level-2 sleep must keep the rest.
            fleet.sleep(level=2)
            fleet.wake()
            assert_not_serving(self)
            assert_every_way_equals_a_cold_start(self, fleet, lambda: self.pixels().tolist(), self.cold, self.device)
            base, with_adapter = self.pixels(), self.pixels("policy")
            report = fleet.update_weights(adapted, merge=True)
            merged = self.pixels()
        error, effect = np.abs(with_adapter - merged), np.abs(base - merged)
        figures = f"the adapter is off by {error.mean()} and at most {error.max()}, and the base by {effect.mean()}"
        assert error.max() <= rounding and effect.mean() > 2 * error.mean(), figures
        return report
