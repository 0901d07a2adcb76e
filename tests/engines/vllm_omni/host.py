"""A user's program: it builds an `AsyncOmni` and attaches omnictl to it. It runs in another process than the tests."""

import numpy as np

import omnictl
from tests.engines.vllm.host import greedy, named
from tests.engines.vllm.program import Program

#: The inference steps of a plain request and of a slow one.
STEPS, SLOW_STEPS = 2, 12
PROMPT, SIZE, SEED = "a red kite", 32, 1


class Host(Program):
    def build(self, model, **options):
        from vllm.plugins import load_general_plugins
        from vllm_omni.entrypoints.async_omni import AsyncOmni

        load_general_plugins()  # For the test platform's pipelines.
        self.omni = AsyncOmni(model=str(model), **{"dtype": "float32", "enforce_eager": True, **options})

    async def attach(self, **settings):
        self.replica = omnictl.attach(self.omni, **{"listen": "127.0.0.1:0", **settings})
        return self.replica.address

    def end(self):
        self.detach()
        if omni := vars(self).pop("omni", None):
            omni.shutdown()

    async def call_omni(self, method, **kwargs):
        return await getattr(self.omni, method)(**kwargs)

    async def paint(self, steps=STEPS, adapter=None):
        outputs = self.omni.generate({"prompt": PROMPT}, sampling_params_list=[_painting(steps, named(adapter))])
        return [_plain(output) async for output in outputs][-1]

    async def write(self, prompt, tokens):
        """For a pipeline of one autoregressive stage."""
        return [_plain(output) async for output in self.omni.generate(prompt, greedy(tokens))][-1]

    async def through_stages(self, prompt, tokens, adapter=None, steps=None):
        """The last output of each stage. Without `steps`, the request stops before the diffusion stage."""
        outputs = self.omni.generate(
            {"prompt_token_ids": prompt, "picture": PROMPT},
            sampling_params_list=[*map(greedy, tokens), _painting(steps)],
            output_modalities=["text", "image"] if steps else ["text"],
            lora_request=named(adapter),
        )
        return {output.stage_id: _plain(output) async for output in outputs}


def _painting(steps, adapter=None):
    from vllm_omni.inputs.data import OmniDiffusionSamplingParams

    return OmniDiffusionSamplingParams(
        height=SIZE, width=SIZE, num_inference_steps=steps, seed=SEED, lora_request=adapter
    )


def _plain(output):
    if output.final_output_type != "text":
        return np.asarray(output.images[0])
    [sample] = output.outputs
    steps = zip(sample.token_ids, sample.logprobs or (), strict=False)
    return list(sample.token_ids), [step[token].logprob for token, step in steps]
