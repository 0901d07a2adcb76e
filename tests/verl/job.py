"""verl's FSDP2 workers, vLLM servers and checkpoint manager, called in the order that its trainers use.

Each argument is SCENARIO:TRAINER_RANKS:ENGINE_RANKS. They run side by side, and at most one may be colocated.
"""

import asyncio
import sys
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from hydra import compose, initialize_config_module
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import LLMServerManager

import omnictl
from tests import models
from tests.conformance import LanguageSubject, eventually

KIND, DEADLINE = "tied", 300
#: Hydra and transformers' loader keep global state.
ONE_AT_A_TIME = threading.Lock()

SWITCH = ["rollout.name=omnictl_vllm"]
STANDALONE = [
    "rollout.checkpoint_engine.backend=omnictl",
    "rollout.checkpoint_engine.custom_backend_module=omnictl_verl.standalone",
]
LORA = ["model.lora_rank=8", "model.lora_alpha=16"]
ON_A_CPU = [
    *("model.use_remove_padding=false", "+model.override_config.attn_implementation=eager"),
    *("actor.strategy=fsdp2", "actor.fsdp_config.use_torch_compile=false", "actor.use_torch_compile=false"),
    *("actor.ppo_micro_batch_size_per_gpu=1", "rollout.log_prob_micro_batch_size_per_gpu=1"),
    *("rollout.dtype=float32", "rollout.enforce_eager=true", "rollout.max_model_len=1024", "rollout.max_num_seqs=8"),
    "rollout.max_num_batched_tokens=256",
    "+rollout.engine_kwargs.vllm.block_size=32",
    f"+rollout.engine_kwargs.vllm.kv_cache_memory_bytes={32 << 20}",
    # Less than the model, so that it is streamed while the trainer's ranks gather it.
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
]


def configure(*settings):
    settings = [*SWITCH, *ON_A_CPU, f"model.path={models.checkpoint(KIND, 'a')}", *settings]
    with ONE_AT_A_TIME, initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [f"{'+' * it.count('+')}actor_rollout_ref.{it.lstrip('+')}" for it in settings])


def cold(weights):
    with ONE_AT_A_TIME:
        return models.reference(KIND, weights)


def load(worker, state):
    set_model_state_dict(worker.actor.engine.module, state, options=StateDictOptions(full_state_dict=True))


class Job:
    def __init__(self, trainers, ranks, *settings, colocated=True):
        gpus = trainers if colocated else ranks
        sizes = [f"rollout.tensor_model_parallel_size={ranks}", f"rollout.n_gpus_per_node={gpus}"]
        # A second process for a single rank would only import vLLM again.
        sizes += ["+rollout.engine_kwargs.vllm.distributed_executor_backend=uni"] * (ranks == 1)
        config = configure(*sizes, *settings)
        role = "actor_rollout" if colocated else "actor"
        worker = RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config=config.actor_rollout_ref, role=role)
        pool = RayResourcePool([trainers], name_prefix=role, max_colocate_count=1)
        self.trainer = RayWorkerGroup(pool, worker, device_name="cpu")
        self.trainer.init_model()
        servers = LLMServerManager(config, self.trainer) if colocated else LLMServerManager(config, start_rank=8)
        asyncio.run(servers._initialize_llm_servers())  # `create` would also start a load balancer
        self.servers = servers.server_handles
        backend = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(backend, self.trainer, servers.get_replicas())
        endpoints = ray.get([server.endpoint.remote() for server in self.servers], timeout=DEADLINE)
        self.fleet = omnictl.connect(*(it.address for it in endpoints), token=endpoints[0].token)
        assert len(endpoints) == gpus // ranks
        # verl starts its engines on random weights.
        assert not any(replica.ready for replica in self.fleet.status().replicas)

    def train(self, model):
        """Makes the trainer's weights those of `model`."""
        ray.get([it.__ray_call__.remote(load, model.state_dict()) for it in self.trainer.workers], timeout=DEADLINE)

    def ask(self, server, tokens=4):
        sampling = {"temperature": 0, "logprobs": True, "ignore_eos": True, "max_tokens": tokens}
        return server.generate.remote(models.PROMPT, sampling, uuid.uuid4().hex)

    def check(self, model, step):
        for answer in ray.get([self.ask(server) for server in self.servers], timeout=DEADLINE):
            error = models.logprob_error(model, models.PROMPT, answer.token_ids, answer.log_probs)
            assert error < LanguageSubject.tolerance
            assert answer.extra_fields["global_steps"] == step

    def colocated_step(self, model, step):
        self.manager.sleep_replicas()
        assert all(it.message.asleep == ["kv_cache", "weights"] for it in self.fleet.status().replicas)
        self.train(model)
        self.manager.update_weights(step)
        self.check(model, step)

    def versions(self):
        return {replica.version for replica in self.fleet.status().replicas}


def full(trainers, ranks):
    job = Job(trainers, ranks)
    for step, weights in enumerate("aba"):
        job.colocated_step(cold(weights), step)
    assert job.versions() == {3}
    assert job.fleet.verify(cold("a")).ok


def adapter(trainers, ranks):
    job = Job(trainers, ranks, *LORA)
    with ONE_AT_A_TIME:
        policies = [models.with_adapter(models.model(KIND, "b"), models.lora_config(KIND, "x"), it) for it in (0, 1)]
    for step, which in enumerate((0, 1, 0)):
        job.colocated_step(policies[which], step)
    assert job.versions() == {1}, "the base goes once"

    next(it for name, it in policies[1].named_parameters() if "lora_B" in name).data[0] = float("nan")
    job.train(policies[1])
    with pytest.raises(omnictl.Error, match="lora_B") as refusal:
        job.manager.update_weights(3)
    assert refusal.value.cause.reason == "NOT_FINITE"
    job.check(policies[0], 2)


def refusals():
    for settings, advice in [
        (["rollout.checkpoint_engine.backend=nccl"], "backend=omnictl"),
        (["rollout.quantization=fp8"], "rollout.quantization"),
        ([*STANDALONE, *LORA], "model.lora.merge=true"),
    ]:
        with pytest.raises(omnictl.Error, match=advice):
            LLMServerManager.create(configure("rollout.nnodes=1", *settings))


def standalone(trainers, ranks):
    job = Job(trainers, ranks, *STANDALONE, "rollout.nnodes=1", colocated=False)
    job.manager.update_weights(0)
    job.check(cold("a"), 0)
    for step, weights in enumerate("ba", 1):
        job.train(cold(weights))
        running = job.ask(job.servers[0], tokens=880)
        eventually(lambda: job.fleet.status().replicas[0].message.running_requests, "the request to begin")
        job.manager.update_weights(step)
        assert ray.get(running, timeout=DEADLINE).stop_reason == "aborted"
        job.check(cold(weights), step)
    assert job.versions() == {3}


def run(argument):
    scenario, *sizes = argument.split(":")
    try:
        {"refusals": refusals, "full": full, "adapter": adapter, "standalone": standalone}[scenario](*map(int, sizes))
    except Exception:
        traceback.print_exc()
    else:
        print(f"passed {argument}")


if __name__ == "__main__":
    ray.init(num_cpus=32, num_gpus=8, object_store_memory=80 << 20, include_dashboard=False)
    try:
        run("refusals")
        with ThreadPoolExecutor() as pool:
            pool.map(run, sys.argv[1:])
    finally:
        ray.shutdown()
