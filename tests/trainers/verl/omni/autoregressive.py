"""verl-omni's server for Qwen3-Omni's thinker, in this process, sent what verl-omni's trainer would gather.

It needs verl-omni to be installed: see with_verl_omni.py.
"""

import asyncio
import json
import shutil
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import ray
from hydra import compose, initialize_config_module
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode

import omnictl
from tests import models
from tests.conformance import LanguageSubject
from tests.engines.sglang_omni import qwen

PROMPT = [token for token in models.PROMPT if token not in qwen.IDS.values()]
ENGINE = {"output_mode": "ar", "pipeline_name": "qwen3_omni_moe", "distributed_executor_backend": "uni"}
ENGINE |= {"skip_mm_profiling": True, "block_size": 32, "kv_cache_memory_bytes": 8 << 20}
SETTINGS = {
    **{"rollout.name": "omnictl_vllm_omni", "rollout.load_format": "auto", "rollout.tensor_model_parallel_size": 1},
    **{"rollout.dtype": "float32", "rollout.enforce_eager": True, "rollout.max_num_seqs": 1},
    **{"rollout.max_model_len": 256, "rollout.max_num_batched_tokens": 256, "model.load_tokenizer": False},
    "model.override_config.attn_implementation": "eager",
    **{f"rollout.engine_kwargs.vllm_omni.{name}": value for name, value in ENGINE.items()},
}


def checkpoint():
    folder = Path(shutil.copytree(qwen.checkpoint("a"), tempfile.mkdtemp(), dirs_exist_ok=True))
    config = json.loads((folder / "config.json").read_text())
    config["thinker_config"]["vision_config"] |= {"image_size": 16, "apply_vit_abs_pos_embed": True}
    config["talker_config"]["accept_hidden_layer"] = 1
    config["thinker_config"]["text_config"]["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
    return folder


async def main():
    # Before vLLM is imported, which patches transformers.
    thinkers, folder = {weights: qwen.thinker(weights) for weights in "ba"}, checkpoint()
    from omnictl_verl.omni.replica import Server

    overrides = [f"++actor_rollout_ref.{name}={value}" for name, value in (SETTINGS | {"model.path": folder}).items()]
    with initialize_config_module("verl_omni.trainer.config", version_base=None):
        config = compose("omni_trainer", overrides).actor_rollout_ref
    server = Server(omega_conf_to_dataclass(config.rollout), config.model, RolloutMode.HYBRID, [], 0, 0, 1, 1, "0")
    await server.launch_server()
    with mock.patch("omnictl_verl.replica.node_address", lambda: "127.0.0.1:0"):
        await server.attach("secret")
    endpoint = await server.endpoint()
    with omnictl.connect(endpoint.address, token=endpoint.token) as fleet:
        for thinker in thinkers.values():
            await server.sleep()
            await server.wake_up(["weights"])
            await asyncio.to_thread(endpoint.send, fleet, thinker.state_dict(prefix="thinker.").items(), 1 << 20)
            await server.wake_up(["kv_cache"])
            sampling = {"temperature": 0, "logprobs": True, "ignore_eos": True, "max_tokens": 4}
            answer = await server.generate(PROMPT, sampling, uuid.uuid4().hex)
            assert models.logprob_error(thinker, PROMPT, answer.token_ids, answer.log_probs) < LanguageSubject.tolerance
    print("passed autoregressive")
    server.engine.shutdown()


if __name__ == "__main__":
    # verl's server asks Ray only for these two.
    ray.util.get_node_ip_address = lambda: "127.0.0.1"
    ray.get_runtime_context = lambda: mock.Mock(get_job_id=lambda: "0")
    asyncio.run(main())
