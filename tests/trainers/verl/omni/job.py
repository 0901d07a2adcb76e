"""verl-omni's FSDP2 workers, vLLM-Omni servers and checkpoint managers, called in the order that its trainers use.

The argument is SCENARIO:TRAINER_RANKS:ENGINE_RANKS. It needs verl-omni to be installed: see with_verl_omni.py.
"""

import asyncio
import dataclasses
import shutil
import sys
import tempfile
import uuid

import pytest
import ray
from hydra import compose, initialize_config_module
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from transformers import AutoTokenizer
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager
from verl_omni.workers.checkpoint_engine import OmniCheckpointEngineManager
from verl_omni.workers.engine_workers import ActorRolloutRefWorker

import omnictl
from tests.conformance import eventually
from tests.engines.vllm_omni import checkpoints, host
from tests.trainers.verl.omni import policies

DEADLINE = 300

SWITCH = ["rollout.name=omnictl_vllm_omni"]
STANDALONE = [
    "rollout.checkpoint_engine.backend=omnictl",
    "rollout.checkpoint_engine.custom_backend_module=omnictl_verl.standalone",
    "rollout.nnodes=1",
]
LORA = [
    f"model.lora_rank={policies.CONFIG.r}",
    f"model.lora_alpha={policies.CONFIG.lora_alpha}",
    f"model.target_modules=[{','.join(policies.CONFIG.target_modules)}]",
]
ON_A_CPU = [
    *("model.algorithm=flow_grpo", "model.attn_backend=native", "rollout.rollout_attn_backend=TORCH_SDPA"),
    *("actor.strategy=fsdp2", "actor.ppo_micro_batch_size_per_gpu=1", "rollout.log_prob_micro_batch_size_per_gpu=1"),
    *("rollout.dtype=float32", "rollout.enforce_eager=true", "rollout.max_num_seqs=1"),
]


def configure(path, *settings):
    settings = [*SWITCH, *ON_A_CPU, f"model.path={path}", *settings]
    with initialize_config_module("verl_omni.trainer.config", version_base=None):
        overrides = [f"{'+' * setting.count('+')}actor_rollout_ref.{setting.lstrip('+')}" for setting in settings]
        return compose("diffusion_trainer", overrides)


def load(worker, state):
    set_model_state_dict(worker.actor.engine.module, state, options=StateDictOptions(full_state_dict=True))


class Side:
    """The colocated replicas, or the standalone ones."""

    def __init__(self, servers, manager):
        self.servers, self.manager = servers.server_handles, manager
        endpoints = ray.get([server.endpoint.remote() for server in self.servers], timeout=DEADLINE)
        self.fleet = omnictl.connect(*(endpoint.address for endpoint in endpoints), token=endpoints[0].token)

    def ask(self, server, steps=host.STEPS):
        sampling = {"height": host.SIZE, "width": host.SIZE, "num_inference_steps": steps, "seed": host.SEED}
        return server.generate.remote(prompt(), {**sampling, "noise_level": 0.0, "logprobs": False}, uuid.uuid4().hex)

    def check(self, *weights):
        for server in self.servers:
            check(self.ask(server), *weights)

    def versions(self):
        return {replica.version for replica in self.fleet.status().replicas}


def prompt():
    from diffusers import QwenImagePipeline

    folder = checkpoints.pipeline("qwen", "a")
    template = QwenImagePipeline(None, None, None, None, None).prompt_template_encode
    return AutoTokenizer.from_pretrained(folder / "tokenizer").encode(template.format(host.PROMPT))


def check(request, *weights, steps=host.STEPS):
    image = ray.get(request, timeout=DEADLINE).diffusion_output.permute(1, 2, 0).numpy()
    policies.assert_painted_by(image, *weights, steps=steps)


class Job:
    def __init__(self, trainers, ranks, path, *settings):
        sizes = [f"rollout.tensor_model_parallel_size={ranks}", f"rollout.n_gpus_per_node={trainers}"]
        # A second process for a single rank would only import vLLM-Omni again.
        sizes += ["+rollout.engine_kwargs.vllm_omni.distributed_executor_backend=uni"] * (ranks == 1)
        config = self.config = configure(path, *sizes, *settings)
        actor = ray.remote(ActorRolloutRefWorker)
        worker = RayClassWithInitArgs(actor, config=config.actor_rollout_ref, role="actor_rollout")
        self.trainer = RayWorkerGroup(RayResourcePool([trainers], max_colocate_count=1), worker, device_name="cpu")
        self.trainer.init_model()
        ray.get([worker.__ray_call__.remote(lambda _: policies.without_cuda_ipc()) for worker in self.trainer.workers])
        self.colocated = self._side(LLMServerManager(config, self.trainer), CheckpointEngineManager, backend="naive")
        assert len(self.colocated.servers) == trainers // ranks

    def add_standalone(self):
        return self._side(LLMServerManager(self.config, start_rank=8), OmniCheckpointEngineManager)

    def _side(self, servers, manager, **changes):
        asyncio.run(servers._initialize_llm_servers())  # `create` would also start a load balancer
        backend = omega_conf_to_dataclass(self.config.actor_rollout_ref.rollout.checkpoint_engine)
        return Side(servers, manager(dataclasses.replace(backend, **changes), self.trainer, servers.get_replicas()))

    def train(self, state):
        ray.get([worker.__ray_call__.remote(load, state) for worker in self.trainer.workers], timeout=DEADLINE)

    def colocated_step(self, state, step):
        self.colocated.manager.sleep_replicas()
        assert all(replica.message.asleep == ["weights"] for replica in self.colocated.fleet.status().replicas)
        self.train(state)
        self.colocated.manager.update_weights(step)


def with_other_blocks():
    """The pipeline "a" with the transformer blocks of "b": only an engine that is sent the base paints as "a" does."""
    folder = shutil.copytree(checkpoints.pipeline("qwen", "a"), tempfile.mkdtemp(), dirs_exist_ok=True)
    transformer = checkpoints.transformer("qwen", "a")
    transformer.transformer_blocks = checkpoints.transformer("qwen", "b").transformer_blocks
    transformer.save_pretrained(f"{folder}/transformer")
    return folder


def refuses_a_nan(job, side):
    job.train(policies.with_a_nan(policies.adapted("y").state_dict()))
    with pytest.raises(omnictl.Error, match="lora_B") as refusal:
        side.manager.update_weights(9)
    assert refusal.value.cause.reason == "NOT_FINITE"


def adapter(trainers, ranks):
    job = Job(trainers, ranks, with_other_blocks(), *LORA)
    for step, which in enumerate("xyx"):
        job.colocated_step(policies.adapted(which).state_dict(), step)
        job.colocated.check("a", which)
    assert job.colocated.versions() == {1}, "the base goes once"
    refuses_a_nan(job, job.colocated)
    job.colocated.check("a", "x")
    job.colocated_step(policies.adapted("y").state_dict(), 3)
    job.colocated.check("a", "y")


def both_sides(job, steps):
    """As in the `separate_async` trainer. `steps` pairs the trainer's state with what a cold start would load."""
    side, before = job.add_standalone(), ("a",)
    for step, (state, weights) in enumerate(steps):
        job.colocated_step(state, step)
        job.colocated.check(*weights)
        running = side.ask(side.servers[0], host.SLOW_STEPS)
        eventually(lambda: side.fleet.status().replicas[0].message.running_requests, "the request to begin")
        side.manager.update_weights(step)
        check(running, *before, steps=host.SLOW_STEPS)
        side.check(*weights)
        before = weights
    return side


def standalone_adapter(trainers, ranks):
    job = Job(trainers, ranks, checkpoints.pipeline("qwen", "a"), *LORA, *STANDALONE, "rollout.load_format=safetensors")
    side = both_sides(job, [(policies.adapted(which).state_dict(), ("a", which)) for which in "xyx"])
    assert side.versions() == job.colocated.versions() == {0}, "no base goes"
    refuses_a_nan(job, side)
    side.manager.resume_generation_replicas()
    side.check("a", "x")


def full(trainers, ranks):
    job = Job(trainers, ranks, checkpoints.pipeline("qwen", "a"), *STANDALONE)
    side = both_sides(job, [(checkpoints.transformer("qwen", weights).state_dict(), (weights,)) for weights in "bab"])
    assert side.versions() == job.colocated.versions() == {3}


def refusals():
    for setting, advice in [
        ("rollout.checkpoint_engine.backend=nccl", "backend=omnictl"),
        ("rollout.quantization=fp8", "rollout.quantization"),
    ]:
        with pytest.raises(omnictl.Error, match=advice):
            LLMServerManager.create(configure(checkpoints.pipeline("qwen", "a"), "rollout.nnodes=1", setting))


if __name__ == "__main__":
    ray.init(num_cpus=32, num_gpus=8, object_store_memory=80 << 20, include_dashboard=False)
    try:
        refusals()
        scenario, *sizes = sys.argv[1].split(":")
        {"adapter": adapter, "standalone_adapter": standalone_adapter, "full": full}[scenario](*map(int, sizes))
        print(f"passed {sys.argv[1]}")
    finally:
        ray.shutdown()
