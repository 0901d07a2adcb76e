"""What a user brings to the engine: a pipeline class and a worker extension, neither of which knows omnictl."""

from pathlib import Path

from safetensors.torch import load_file
from vllm_omni.diffusion.models.sd3.pipeline_sd3 import StableDiffusion3Pipeline
from vllm_omni.diffusion.worker.diffusion_worker import CustomPipelineWorkerExtension


class TintedPipeline(StableDiffusion3Pipeline):
    """Its VAE has a buffer that shows in the image, as FLUX.2's has."""

    def __init__(self, *, od_config):
        super().__init__(od_config=od_config)
        [file] = Path(od_config.model, "vae").glob("*.safetensors")
        self.vae.register_buffer("tint", load_file(file)["tint"].clone())
        self.vae.decoder.register_forward_hook(lambda _module, _inputs, image: image + self.vae.tint)


class Extension(CustomPipelineWorkerExtension):
    def pipeline_name(self):
        return type(self.model_runner.pipeline).__name__

    def placement_group(self):
        import ray

        return ray.util.get_current_placement_group().id.hex()
