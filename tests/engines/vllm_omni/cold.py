"""The images that vLLM-Omni makes when it is started from each set of weights, with no replica attached."""

import functools

import numpy as np

from tests import models
from tests.engines.vllm_omni import checkpoints
from tests.engines.vllm_omni.host import SLOW_STEPS, STEPS, Host
from tests.engines.vllm_omni.processes import HostProcess

STARTS = [("a", None), ("b", None), ("c", None), ("a", "x"), ("a", "y"), ("b", "x")]
OPTIONS = {
    "qwen": {},
    "sd3": {
        "custom_pipeline_args": {"pipeline_class": "tests.engines.vllm_omni.own_code.TintedPipeline"},
        "worker_extension_cls": "tests.engines.vllm_omni.own_code.Extension",
    },
}


@functools.cache
def folder():
    def build(scratch):
        with HostProcess(scratch / "omni.log") as process:
            for family, options in OPTIONS.items():
                for weights, adapter in STARTS:
                    process.run(Host.build, checkpoints.pipeline(family, weights, adapter), **options)
                    images = {str(steps): process.run(Host.paint, steps) for steps in (STEPS, SLOW_STEPS)}
                    np.savez(scratch / f"{family}-{weights}{adapter or ''}.npz", **images)
                    process.run(Host.end)

    model = checkpoints.pipeline("qwen", "a")
    return models.cached(f"cold-{model.parent.name}-{model.name}", build, __file__)


@functools.cache
def images(family, weights, adapter=None):
    """By the number of steps."""
    with np.load(folder() / f"{family}-{weights}{adapter or ''}.npz") as saved:
        return {int(steps): image for steps, image in saved.items()}
