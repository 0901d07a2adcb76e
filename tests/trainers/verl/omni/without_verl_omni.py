"""All of the switch that does not need verl-omni: our rollout and our server, on Ray and before a real vLLM-Omni.

The calls come in the order of verl-omni's worker, through verl's own sender. job.py has the worker itself.
"""

import asyncio
import os
from unittest import mock

import numpy as np
import pytest
import ray
import torch
from peft import get_peft_model_state_dict
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig, RolloutConfig
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

import omnictl
from omnictl_verl.omni.server import OmniServerMixin
from tests.engines.vllm_omni import checkpoints, host
from tests.trainers.verl.omni import policies

NAME = "omnictl_vllm_omni"
CONFIG = RolloutConfig(
    name=NAME,
    load_format="auto",
    tensor_model_parallel_size=2,  # so that a second trainer rank shares the replica
    checkpoint_engine=CheckpointEngineConfig(update_weights_bucket_megabytes=1),
)


class Server(OmniServerMixin):
    config, replica_rank, rollout_mode, lora_as_adapter = CONFIG, 0, RolloutMode.HYBRID, True

    def __init__(self, model, relay):
        from vllm_omni.entrypoints.async_omni import AsyncOmni

        self.engine = AsyncOmni(model=model, dtype="float32", enforce_eager=True, enable_sleep_mode=True)
        self.workers = [relay]

    async def paint(self):
        sampling = host._painting(host.STEPS, await self._resolve_lora_request())
        outputs = self.engine.generate({"prompt": host.PROMPT}, sampling_params_list=[sampling])
        return [np.asarray(output.images[0]) async for output in outputs][-1]


def checkpoint_engine(**options):
    import_external_libs("omnictl_verl.standalone")  # as verl does with `custom_backend_module`, in each process
    return CheckpointEngineRegistry.new("omnictl", bucket_size=1 << 20, **options)


class Relay:
    def execute_checkpoint_engine(self, method, *args):
        if not hasattr(self, "engine"):
            self.engine = checkpoint_engine()
        return getattr(self.engine, method)(*args)


def prefixed(tensors):
    return [(f"transformer.{name}", tensor) for name, tensor in tensors.items()]


def adapter(which):
    return get_peft_model_state_dict(policies.adapted(which))


def rollout_of(rank):
    os.environ["RANK"] = str(rank)
    return get_rollout_class(NAME, "async")(CONFIG, None, None)


async def through_the_socket(rollout, tensors):
    handle, settings = rollout.zmq_handle, {"peft_config": policies.CONFIG.to_dict(), "base_sync_done": True}
    updated = await rollout._execute_method("update_weights_from_ipc", non_block=True, kwargs=settings)
    sender = BucketedWeightSender(handle, use_shm=rollout.use_shm)
    sender.bucket_size = 32 << 10  # Many buckets, each written over the last.
    await sender.async_send_weights(prefixed(tensors))
    await updated


async def main():
    policies.without_cuda_ipc()
    relay = ray.remote(Relay).remote()
    model = str(checkpoints.pipeline("qwen", "a"))
    server = ray.remote(Server).options(name=f"{NAME}_server_0_0").remote(model, relay)
    await server.attach.remote("secret")
    first, second = rollout_of(0), rollout_of(1)

    for weights in "ba":
        await first.release()
        with pytest.raises(Exception, match="asleep"):
            await server.paint.remote()
        await first.resume(["weights"])
        await first.update_weights(prefixed(checkpoints.transformer("qwen", weights).state_dict()))
        await first.resume(["kv_cache"])
        policies.assert_painted_by(await server.paint.remote(), weights)
    print("passed weights")

    for which, other in ("xy", "yx", "xy"):
        await through_the_socket(first, adapter(which))
        await through_the_socket(second, adapter(other))
        policies.assert_painted_by(await server.paint.remote(), "a", which)
    print("passed adapters")

    with pytest.raises(omnictl.Error, match="lora_B") as refusal:
        await through_the_socket(first, policies.with_a_nan(adapter("y")))
    assert refusal.value.reason == "NOT_FINITE"
    policies.assert_painted_by(await server.paint.remote(), "a", "x")
    print("passed refusal")

    # The receiver fails half-way. verl's sender has no deadline of its own.
    clone = mock.patch("torch.Tensor.clone", side_effect=[torch.ones(1), MemoryError])
    tensors = adapter("y")
    with clone, pytest.raises(MemoryError):
        await through_the_socket(first, tensors)
    policies.assert_painted_by(await server.paint.remote(), "a", "x")
    print("passed failure")

    await server.collective_rpc.remote(
        "set_pending_lora_peft_config", kwargs={"peft_config": policies.CONFIG.to_dict()}
    )
    await server.abort_all_requests.remote()
    waiting = server.paint.remote()
    sender = checkpoint_engine(is_master=True)
    topology, _ = sender.build_topology(1, 1, [await relay.execute_checkpoint_engine.remote("prepare")])
    sender.init_process_group(**{name: values[0] for name, values in topology.items()})
    await sender.send_weights(prefixed(adapter("y")))
    await server.resume_generation.remote()
    policies.assert_painted_by(await waiting, "a", "y")
    print("passed standalone")

    await server.__ray_call__.remote(lambda actor: setattr(actor, "lora_as_adapter", False))
    with pytest.raises(omnictl.Error, match=r"model\.lora\.merge"):
        await through_the_socket(first, adapter("x"))
    print("passed unused")


if __name__ == "__main__":
    ray.init(num_cpus=4, object_store_memory=80 << 20, include_dashboard=False)
    try:
        asyncio.run(main())
    finally:
        ray.shutdown()
