"""Adapters on experts, run by SGLang's own Triton kernels in the interpreter."""

import omnictl
from tests import models
from tests.conformance import refusal
from tests.conformance.experts import assert_pefts_numbers
from tests.sglang.subject import FORK, server

#: Those kernels round their results to float16, also for a float32 model.
TOLERANCE = 3e-3


class TestExperts:
    @staticmethod
    def launch(folder):
        return server(folder, "moe", env={"TRITON_INTERPRET": "1", **FORK}, skip_server_warmup=True)

    def test_pefts_default_recipe_adapts_the_experts_and_a_router_is_refused(self, subject, tmp_path):
        def check(targets):
            assert_pefts_numbers(subject, fleet, tmp_path, models.model("moe", "b"), TOLERANCE, target_modules=targets)

        with omnictl.connect(subject.address) as fleet:
            fleet.update_weights(models.tensors("moe", "b"))
            check(models.ATTENTION + models.MLP)
            with refusal("BAD_ADAPTER", "mlp.gate"):
                check("all-linear")
