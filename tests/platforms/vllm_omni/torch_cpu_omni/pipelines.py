"""Any Llama checkpoint is a pipeline of one stage. A deploy file with `pipeline: tiny_stages` gets three."""

import dataclasses

from vllm_omni.config.pipeline_registry import register_pipeline
from vllm_omni.config.stage_config import PipelineConfig, StageExecutionType, StagePipelineConfig

TEXT = {"final_output": True, "final_output_type": "text", "engine_output_type": "text"}
SUBFOLDER = {"model_subdir": "language", "tokenizer_subdir": "language"}


def same_tokens(outputs, prompt, *_, **__):
    """Each stage gets the caller's prompt, so that each can be judged alone."""
    return [{"prompt_token_ids": list(prompt["prompt_token_ids"])}]


def same_text(outputs, prompt, *_):
    return {"prompt": prompt["picture"]}


def register():
    thinker = StagePipelineConfig(stage_id=0, model_stage="thinker", owns_tokenizer=True, **TEXT)
    talker = StagePipelineConfig(
        stage_id=1,
        model_stage="talker",
        input_sources=(0,),
        custom_process_input_func=f"{__name__}.same_tokens",
        **TEXT,
        **SUBFOLDER,
    )
    painter = StagePipelineConfig(
        stage_id=2,
        model_stage="dit",
        execution_type=StageExecutionType.DIFFUSION,
        input_sources=(1,),
        custom_process_input_func=f"{__name__}.same_text",
        model_arch="QwenImagePipeline",
        final_output=True,
        final_output_type="image",
    )
    register_pipeline(PipelineConfig(model_type="llama", model_arch="TinyOmniLlama", stages=(thinker,)))
    stages = (dataclasses.replace(thinker, **SUBFOLDER), talker, painter)
    register_pipeline(PipelineConfig(model_type="tiny_stages", model_arch="TinyOmniStages", stages=stages))
