"""What a user brings to the engine: a pipeline class and a worker extension, neither of which knows omnictl."""

from pathlib import Path

from safetensors.torch import load_file
from vllm_omni.diffusion.models.sd3.pipeline_sd3 import StableDiffusion3Pipeline
from vllm_omni.diffusion.worker.diffusion_worker import CustomPipelineWorkerExtension

from tests.vllm_omni.checkpoints import DIFFUSERS_FILE


class TintedPipeline(StableDiffusion3Pipeline):
    """Its VAE has a buffer that shows in the image, as FLUX.2's has."""

    def __init__(self, *, od_config):
        super().__init__(od_config=od_config)
        self.vae.register_buffer("tint", load_file(Path(od_config.model, "vae", DIFFUSERS_FILE))["tint"].clone())
        self.vae.decoder.register_forward_hook(lambda _module, _inputs, image: image + self.vae.tint)


class Extension(CustomPipelineWorkerExtension):
    def pipeline_name(self):
        return type(self.model_runner.pipeline).__name__
