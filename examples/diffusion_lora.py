"""Trains an adapter of a Qwen-Image pipeline towards a target image, and keeps a running vLLM-Omni in step.

    python examples/diffusion_lora.py PIPELINE --to 127.0.0.1:7700 --url http://127.0.0.1:8000

The base goes to the engine once, and after that only the adapter. docs/engines/vllm-omni.md starts the engine.
"""

import argparse
import base64
import inspect
import io
import json
import urllib.request
from typing import NamedTuple

import numpy as np
import torch
from diffusers import QwenImagePipeline
from peft import LoraConfig
from PIL import Image

import omnictl

PROMPT, SIZE, DENOISING_STEPS, SEED = "a kite", 32, 2, 1
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "img_mlp.net.0.proj", "img_mlp.net.2"]


class Step(NamedTuple):
    """What the two sides painted with the same adapter, with values from 0 to 1, and what the swap cost."""

    target: torch.Tensor
    trainer: torch.Tensor
    engine: torch.Tensor
    swap: omnictl.Report


def error(image, target):
    return (image - target).abs().mean() * 255


def paint(pipeline, seed=SEED):
    """The pipeline's own call without its `no_grad`, so that the gradient flows through every step."""
    call = inspect.unwrap(QwenImagePipeline.__call__)
    options = {"height": SIZE, "width": SIZE, "num_inference_steps": DENOISING_STEPS, "true_cfg_scale": 1}
    return call(pipeline, PROMPT, generator=torch.Generator().manual_seed(seed), output_type="pt", **options).images[0]


def ask_engine(url, adapter):
    options = {"size": f"{SIZE}x{SIZE}", "num_inference_steps": DENOISING_STEPS, "generator_device": "cpu"}
    body = json.dumps({"prompt": PROMPT, "seed": SEED, "lora": {"name": adapter}, **options}).encode()
    request = urllib.request.Request(f"{url}/v1/images/generations", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as reply:
        png = base64.b64decode(json.load(reply)["data"][0]["b64_json"])
    return torch.tensor(np.asarray(Image.open(io.BytesIO(png)))).permute(2, 0, 1) / 255


def train(folder, address, url, steps):
    torch.manual_seed(0)
    pipeline = QwenImagePipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    transformer = pipeline.transformer
    for module in (transformer, pipeline.text_encoder, pipeline.vae):
        module.requires_grad_(False)
    target = paint(pipeline, SEED + 1)  # An image that even a random pipeline can paint.
    transformer.add_adapter(LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS))
    optimizer = torch.optim.Adam([weight for weight in transformer.parameters() if weight.requires_grad], lr=1e-2)

    with omnictl.connect(address) as fleet:
        fleet.wait_ready()
        fleet.update_weights(transformer, component="transformer", merge=False)  # the base alone
        for _ in range(steps):
            swap = fleet.add_lora("policy", transformer, component="transformer")
            image = paint(pipeline)
            yield Step(target, image.detach(), ask_engine(url, "policy"), swap)
            optimizer.zero_grad()
            error(image, target).backward()
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pipeline", help="a Qwen-Image folder with the engine's text encoder and VAE")
    parser.add_argument("--to", default="127.0.0.1:7700", help="omnictl's address")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="vLLM-Omni's own address")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    print("step  trainer's error  engine's error  largest gap  bytes sent")
    for number, (target, trainer, engine, swap) in enumerate(train(args.pipeline, args.to, args.url, args.steps)):
        gap = (trainer - engine).abs().max() * 255
        print(
            f"{number:4}  {error(trainer, target):15.2f}  {error(engine, target):14.2f}  {gap:11.2f}  {swap.bytes:10}"
        )


if __name__ == "__main__":
    main()
