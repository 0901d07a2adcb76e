"""A checkpoint as Megatron and as DeepSpeed hold it, and a job of four ranks that share one import of those."""

from tests.trainers.parallel import on_cpu  # noqa: F401  # isort: skip

import contextlib
import os
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from megatron.bridge.models.conversion import AutoBridge
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from tests.conformance import free_port

RANKS = 4
ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10_000}


@contextlib.contextmanager
def megatron(folder, *, tensor=1, pipeline=1, experts=1, expert_tensor=1, dtype=torch.bfloat16, padding=0):
    """Gives the bridge and this rank's part of the model, which Bridge itself has loaded from `folder`."""
    sizes = {
        **{"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline},
        **{"expert_model_parallel_size": experts, "expert_tensor_parallel_size": expert_tensor},
    }
    with _without_cuda():
        parallel_state.initialize_model_parallel(**sizes)
        try:
            bridge = AutoBridge.from_hf_pretrained(folder)
            config = bridge.to_megatron_provider(load_weights=False)
            plain = {"moe_grouped_gemm": False, "moe_permute_fusion": False, "gradient_accumulation_fusion": False}
            plain |= {"persist_layer_norm": False, "apply_rope_fusion": False, "use_cpu_initialization": True}
            dtypes = {"params_dtype": dtype, "pipeline_dtype": dtype, "bf16": dtype == torch.bfloat16}
            vars(config).update(sizes | plain | dtypes)
            config.finalize()
            layers = get_gpt_layer_local_spec(
                num_experts=config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
            )
            model = GPTModel(
                config,
                layers,
                vocab_size=config.vocab_size + padding,
                max_sequence_length=32,
                position_embedding_type="rope",
                share_embeddings_and_output_weights=config.share_embeddings_and_output_weights,
                pre_process=parallel_state.is_pipeline_first_stage(),
                post_process=parallel_state.is_pipeline_last_stage(),
            ).to(dtype)
            bridge.load_hf_weights([model])
            yield bridge, model
        finally:
            parallel_state.destroy_model_parallel()


@contextlib.contextmanager
def _without_cuda():
    """Megatron asks for these even with `use_cpu_initialization`."""
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", Stream=lambda: None),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
    ):
        yield


def zero_3(model):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": ZERO_3}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(trained), config=config)[0]


def on_every_rank(function, *args):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    torch.multiprocessing.start_processes(_rank, (function, args), RANKS, start_method="fork")


def _rank(rank, function, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    dist.init_process_group("gloo")
    function(*args)
    dist.barrier()
