"""verl's FSDP2 workers, servers and checkpoint manager, called in the order that its trainers use.

The engine is the one that is installed. Each argument is SCENARIO:TRAINER_RANKS:ENGINE_RANKS.
"""

import asyncio
import contextlib
import copy
import sys
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from hydra import compose, initialize_config_module
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import LLMServerManager

import omnictl
from tests import models
from tests.conformance import LanguageSubject, eventually, http
from tests.helpers import fp8_checkpoints
from tests.trainers.verl.cluster import ENGINE

KIND, DEADLINE = "tied", 300
#: Hydra and transformers' loader keep global state.
ONE_AT_A_TIME = threading.Lock()
#: verl names the actors of all colocated replicas alike.
ONE_COLOCATED = threading.Lock()

ENGINE_SETTINGS = {
    "vllm": {"block_size": 32, "kv_cache_memory_bytes": 32 << 20},
    "sglang": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "lora_backend": "torch_native",
        "sleep_on_idle": True,
        "max_total_tokens": 4096,
    },
}
SWITCH = [f"rollout.name=omnictl_{ENGINE}"]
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
    *(f"+rollout.engine_kwargs.{ENGINE}.{name}={value}" for name, value in ENGINE_SETTINGS[ENGINE].items()),
    # Less than the model, so that it is streamed while the trainer's ranks gather it.
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
]


def configure(*settings):
    settings = [*SWITCH, *ON_A_CPU, f"model.path={models.checkpoint(KIND, 'a')}", *settings]
    with ONE_AT_A_TIME, initialize_config_module("verl.trainer.config", version_base=None):
        return compose(
            "ppo_trainer",
            [f"{'+' * setting.count('+')}actor_rollout_ref.{setting.lstrip('+')}" for setting in settings],
        )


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
        pool = RayResourcePool([trainers], name_prefix=uuid.uuid4().hex, max_colocate_count=1)
        self.trainer = RayWorkerGroup(pool, worker, device_name="cpu")
        self.trainer.init_model()
        servers = LLMServerManager(config, self.trainer) if colocated else LLMServerManager(config, start_rank=8)
        asyncio.run(servers._initialize_llm_servers())  # `create` would also start a load balancer
        self.servers, self.addresses = servers.server_handles, servers.server_addresses
        backend = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(backend, self.trainer, servers.get_replicas())
        endpoints = ray.get([server.endpoint.remote() for server in self.servers], timeout=DEADLINE)
        self.fleet = omnictl.connect(*(endpoint.address for endpoint in endpoints), token=endpoints[0].token)
        assert len(endpoints) == gpus // ranks
        # verl starts its engines on random weights.
        assert not any(replica.ready for replica in self.fleet.status().replicas)

    def train(self, model):
        """Makes the trainer's weights those of `model`."""
        self.on_trainers(load, model.state_dict())

    def on_trainers(self, function, *args):
        ray.get([worker.__ray_call__.remote(function, *args) for worker in self.trainer.workers], timeout=DEADLINE)

    def ask(self, server, tokens=4):
        sampling = {"temperature": 0, "logprobs": True, "ignore_eos": True, "max_tokens": tokens}
        return server.generate.remote(models.PROMPT, sampling, uuid.uuid4().hex)

    def check(self, model, step, asked=()):
        for answer in ray.get([*asked, *(self.ask(server) for server in self.servers)], timeout=DEADLINE):
            error = models.logprob_error(model, models.PROMPT, answer.token_ids, answer.log_probs)
            assert error < LanguageSubject.tolerance, f"a log-probability is off by {error}"
            assert answer.extra_fields["global_steps"] == step

    def colocated_step(self, model, step, asleep=("kv_cache", "weights"), expected=None):
        self.manager.sleep_replicas()
        assert all(replica.message.asleep == list(asleep) for replica in self.fleet.status().replicas)
        self.train(model)
        self.manager.update_weights(step)
        self.check(expected or model, step)

    def refuses_a_nan(self, model, tensor):
        spoilt = copy.deepcopy(model)
        next(parameter for name, parameter in spoilt.named_parameters() if tensor in name).data[0] = float("nan")
        self.train(spoilt)
        with pytest.raises(omnictl.Error, match=tensor) as refusal:
            self.manager.update_weights(99)
        assert refusal.value.cause.reason == "NOT_FINITE"

    def versions(self):
        return {replica.version for replica in self.fleet.status().replicas}


@contextlib.contextmanager
def colocated(*arguments):
    with ONE_COLOCATED:
        job = Job(*arguments)
        try:
            yield job
        finally:
            for actor in (*job.servers, *job.trainer.workers):
                ray.kill(actor)


def policies():
    with ONE_AT_A_TIME:
        return [models.with_adapter(models.model(KIND, "b"), models.lora_config(KIND, "x"), seed) for seed in (0, 1)]


def full(trainers, ranks):
    with colocated(trainers, ranks) as job:
        for step, weights in enumerate("aba"):
            job.colocated_step(cold(weights), step)
        assert job.versions() == {3}
        assert job.fleet.verify(cold("a")).ok


def adapter(trainers, ranks):
    first, second = policies()
    # verl leaves the base of a LoRA model in SGLang's memory.
    asleep = ["kv_cache"] if ENGINE == "sglang" else ["kv_cache", "weights"]
    with colocated(trainers, ranks, *LORA) as job:
        for step, policy in enumerate((first, second, first)):
            job.colocated_step(policy, step, asleep)
        assert job.versions() == {1}, "the base goes once"
        job.refuses_a_nan(second, "lora_B")
        job.check(first, 2)


def merged(trainers, ranks):
    """Every step sends full weights, after a sleep that has discarded the last ones."""
    first, second = policies()
    with colocated(trainers, ranks, *LORA, "model.lora.merge=true") as job:
        for step, policy in enumerate((first, second, first)):
            # verl rounds merged weights to bfloat16.
            expected = copy.deepcopy(policy).merge_and_unload()
            for weight in expected.parameters():
                weight.data.copy_(weight.bfloat16())
            job.colocated_step(policy, step, expected=expected)
        assert job.versions() == {3}
        assert not job.fleet.status().replicas[0].message.loras


def export_instead(worker, state):
    """As a user's subclass may, the engine then exports other weights than its module's."""
    worker.actor.engine.get_per_tensor_param = lambda: (iter(state.items()), None)


def forbid_gathering(worker):
    del worker.actor.engine.get_per_tensor_param
    worker.checkpoint_engine.init_process_group({})  # Drops the connection that rank 0 had alone.
    DTensor.full_tensor = None


def standalone(trainers, ranks, *settings, trained=cold, served=cold):
    job = Job(trainers, ranks, *STANDALONE, "rollout.nnodes=1", *settings, colocated=False)
    job.on_trainers(export_instead, trained("b").state_dict())
    job.manager.update_weights(0)
    job.check(served("b"), 0)

    job.on_trainers(forbid_gathering)
    job.manager.update_weights(0)
    job.check(served("a"), 0)
    assert http(f"http://{job.addresses[0]}/v1/models")["data"]

    job.train(trained("b"))
    running = job.ask(job.servers[0], tokens=880)
    eventually(lambda: job.fleet.status().replicas[0].message.running_requests, "the request to begin")
    job.manager.update_weights(1)
    assert ray.get(running, timeout=DEADLINE).stop_reason in ("aborted", "abort")
    job.check(served("b"), 1)

    job.refuses_a_nan(trained("a"), "embed_tokens")
    job.manager.resume_kv_cache_replicas()
    job.manager.resume_generation_replicas()
    job.check(served("b"), 1)

    # A request that comes in the middle of an update waits for it.
    job.manager.abort_replicas()
    job.manager.release_kv_cache_replicas()
    waiting = job.ask(job.servers[0])
    job.train(trained("a"))
    job.manager.update_weights(2)
    job.check(served("a"), 2, asked=[waiting])
    assert job.versions() == {4}


def standalone_fp8(trainers, ranks):
    with ONE_AT_A_TIME:
        folders = {weights: fp8_checkpoints.unquantised(weights) for weights in "ab"}
        trained = {weights: AutoModelForCausalLM.from_pretrained(folder) for weights, folder in folders.items()}
        served = {weights: fp8_checkpoints.dequantised(folder) for weights, folder in folders.items()}
    settings = "rollout.quantization=fp8", f"model.path={folders['a']}"
    standalone(trainers, ranks, *settings, trained=trained.get, served=served.get)


def refusals():
    mistakes = [
        ([], "backend=omnictl and .*custom_backend_module=omnictl_verl.standalone"),
        (STANDALONE[:1], "also set .*custom_backend_module=omnictl_verl.standalone"),
        (["rollout.checkpoint_engine.backend=nccl"], "backend=omnictl"),
        (["rollout.quantization=torchao"], "rollout.quantization=torchao"),
        (["rollout.pipeline_model_parallel_size=2"], "pipeline_model_parallel_size"),
        ([*STANDALONE, *LORA], "model.lora.merge=true"),
    ]
    if ENGINE == "sglang":
        mistakes += [
            (["rollout.data_parallel_size=2"], "data_parallel_size"),
            (["rollout.enable_rollout_routing_replay=true"], "routing_replay"),
            (["model.mtp.enable=true", "model.mtp.enable_rollout=true"], "mtp.enable_rollout"),
        ]
    for settings, advice in mistakes:
        with pytest.raises(omnictl.Error, match=advice):
            LLMServerManager.create(configure("rollout.nnodes=1", *settings))
    with pytest.raises(ValueError, match=f"Available: .*omnictl_{ENGINE}"):
        LLMServerManager.create(configure("rollout.nnodes=1", "rollout.name=omnictl"))


def run(argument):
    scenario, *sizes = argument.split(":")
    scenarios = {
        scenario.__name__: scenario for scenario in (refusals, full, adapter, merged, standalone, standalone_fp8)
    }
    try:
        scenarios[scenario](*map(int, sizes))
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
