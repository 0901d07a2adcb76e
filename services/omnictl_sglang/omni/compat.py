"""The one file that imports sglang-omni. It has no plugin points, so this is also the way into its stages."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from omnictl.shim.releases import Supported, exported

SUPPORTED = Supported("sglang-omni", "sglang_omni", oldest="0.1.9", newest="0.1.9")
#: Our admin action, and our key in a request's metadata.
NAME = "omnictl"

_WORKERS = "sglang_omni.pipeline.stage_workers"
_COORDINATOR = "sglang_omni.pipeline.coordinator:Coordinator"
_SCHEDULER = "sglang_omni.scheduling.omni_scheduler:OmniScheduler"

QWEN = "sglang_omni.models.qwen3_omni"
TALKER = f"{QWEN}.stages.create_talker_ar_executor_from_config"
TALKER_PREFILL = f"{QWEN}.components.talker_prefill:TalkerPrefillBuilder"

IN_FRONT_END = [
    f"{_WORKERS}:",
    "sglang_omni.model_runner.model_worker:ModelWorker",
    "sglang_omni.proto:OmniRequest",
    "sglang_omni.proto.session:SESSION_METADATA_KEY",
    "sglang_omni.scheduling.message:IncomingMessage",
    "sglang_omni.scheduling.stage_cache:StageOutputCache",
    "sglang_omni.serve.openai_api:",
    *(f"sglang_omni.serve.protocol:{name}" for name in ("ModelCard", "ModelList")),
    f"{_WORKERS}:stage_process_main",
    f"{_WORKERS}:construct_scheduler",
    *(f"{_COORDINATOR}.{name}" for name in ("submit_request", "open_session", "reject_completion_future", "health")),
    "sglang_omni.model_runner.model_worker:ModelWorker.init_model_runner",
    "sglang_omni.scheduling.simple_scheduler:SimpleScheduler.next_message",
    "sglang_omni.scheduling.stage_cache:StageOutputCache.clear",
    "sglang_omni.serve.openai_api:FastAPI",
    "sglang_omni.serve.openai_errors:generation_error_status_code",
]
IN_SERVER = [
    "sglang_omni.cli:app",
    "sglang_omni.serve.launcher:",
    *(f"sglang_omni.serve.launcher:{name}" for name in ("MultiProcessPipelineRunner", "warm_up_server")),
    *IN_FRONT_END,
]
IN_SCHEDULER = [
    *(f"{_SCHEDULER}.{name}" for name in ("should_enqueue_admin", "run_admin_action", "enqueue_built_request")),
    f"{_SCHEDULER}.resolve_pending_async",
    "sglang_omni.vendor.sglang.server_args:override_server_args",
]


def __getattr__(name: str) -> Any:
    return exported(name, (*IN_SERVER, *IN_SCHEDULER))


def saved_thinker_embeddings(model_path: Path) -> Any:
    from sglang_omni.models.qwen3_omni.components import talker_prefill

    file, name = talker_prefill.resolve_embed_source(str(model_path))
    with talker_prefill.safe_open(str(file), framework="pt", device="cpu") as saved:
        return saved.get_tensor(name).clone()


def read_thinker_embeddings_with(rows: Callable[[list[int]], Any]) -> None:
    """From now on this process's talker asks `rows`, and not the checkpoint."""
    from sglang_omni.models.qwen3_omni.components import talker_prefill

    talker_prefill.load_thinker_embedding_rows = lambda _path, tokens: rows(tokens)
