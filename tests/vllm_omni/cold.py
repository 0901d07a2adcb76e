"""The images that vLLM-Omni makes when it is started from each set of weights, with no omnictl involved."""

import asyncio
import functools
import subprocess
import sys

import numpy as np

from tests import models
from tests.conformance.process import ROOT
from tests.vllm_omni import checkpoints

STARTS = [("a", None), ("b", None), ("c", None), ("a", "x"), ("a", "y"), ("b", "x")]
#: The inference steps of a plain request and of a slow one.
STEPS, SLOW_STEPS = 2, 12
PROMPT, SIZE, SEED = "a red kite", 32, 1
OPTIONS = {
    "qwen": {},
    "sd3": {
        "custom_pipeline_args": {"pipeline_class": "tests.vllm_omni.own_code.TintedPipeline"},
        "worker_extension_cls": "tests.vllm_omni.own_code.Extension",
    },
}


def painting(steps=STEPS, adapter=None):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    return OmniDiffusionSamplingParams(
        height=SIZE, width=SIZE, num_inference_steps=steps, seed=SEED, lora_request=adapter
    )


async def paint(omni, steps=STEPS, adapter=None):
    """None if the request was aborted."""
    outputs = [it async for it in omni.generate({"prompt": PROMPT}, sampling_params_list=[painting(steps, adapter)])]
    return np.asarray(outputs[-1].images[0]) if outputs[-1].images else None


async def _paint_all(folder):
    from vllm_omni.diffusion.diffusion_engine import DiffusionEngine
    from vllm_omni.entrypoints.async_omni import AsyncOmni

    DiffusionEngine.run_startup_warmup = lambda _: None  # It paints 512 x 512, which is most of a start.
    for family, options in OPTIONS.items():
        for weights, adapter in STARTS:
            model = str(checkpoints.pipeline(family, weights, adapter))
            omni = AsyncOmni(model=model, dtype="float32", enforce_eager=True, **options)
            try:
                images = {str(steps): await paint(omni, steps) for steps in (STEPS, SLOW_STEPS)}
            finally:
                omni.shutdown()
            np.savez(f"{folder}/{family}-{weights}{adapter or ''}.npz", **images)


@functools.cache
def folder():
    def build(scratch):
        for family in OPTIONS:  # Here, because the engine patches the libraries that write them.
            for start in STARTS:
                checkpoints.pipeline(family, *start)
        subprocess.run([sys.executable, "-m", __name__, scratch], cwd=ROOT, check=True, timeout=540)

    return models.cached(f"cold-{checkpoints.pipeline('qwen', 'a').parent.name}", build, __file__)


@functools.cache
def images(family, weights, adapter=None):
    """By the number of steps."""
    with np.load(folder() / f"{family}-{weights}{adapter or ''}.npz") as saved:
        return {int(steps): image for steps, image in saved.items()}


if __name__ == "__main__":
    asyncio.run(_paint_all(sys.argv[1]))
