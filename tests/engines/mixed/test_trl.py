"""TRL's own vLLM client generates, and omnictl carries the weights."""

import subprocess

import omnictl
from tests import models
from tests.helpers.paths import ROOT, VENVS


def test_use_vllm_and_the_asynchronous_trainer_update_through_omnictl(engines, tmp_path):
    vllm = engines[0]
    before = vllm.status().header.version
    # The engine has weights "a", so TRL's log-probabilities agree with it only if the transfer works.
    script = [
        "-m",
        "tests.trainers.callback.with_trl",
        models.checkpoint("llama", "b"),
        vllm.address,
        vllm.url,
        tmp_path,
    ]
    try:
        subprocess.run([VENVS / "vllm/bin/python", *script], cwd=ROOT, check=True, timeout=400)
        assert vllm.status().header.version == before + 4
    finally:
        with omnictl.connect(vllm.address) as fleet:
            fleet.update_weights(models.tensors("llama", "a"))
