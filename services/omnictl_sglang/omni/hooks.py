"""What the shim replaces in sglang-omni, which has no plugin points, and its way into the stages' processes."""

from __future__ import annotations

from typing import Any

from omnictl.shim.releases import Supported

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
    f"{_WORKERS}:stage_process_main",
    f"{_WORKERS}:construct_scheduler",
    *(f"{_COORDINATOR}.{name}" for name in ("submit_request", "open_session", "reject_completion_future", "health")),
    "sglang_omni.model_runner.model_worker:ModelWorker.init_model_runner",
    "sglang_omni.scheduling.simple_scheduler:SimpleScheduler.next_message",
    "sglang_omni.scheduling.stage_cache:StageOutputCache.clear",
    "sglang_omni.serve.openai_api:FastAPI",
    "sglang_omni.serve.openai_errors:generation_error_status_code",
    "omnictl_sglang.omni.engine:OmniEngine",
]
IN_SERVER = [
    *(f"sglang_omni.serve.launcher:{name}" for name in ("MultiProcessPipelineRunner", "warm_up_server")),
    *IN_FRONT_END,
]
IN_SCHEDULER = [
    f"{_SCHEDULER}.{name}"
    for name in ("should_enqueue_admin", "run_admin_action", "enqueue_built_request", "resolve_pending_async")
]

#: sglang-omni's own ways to change what the replica answers for, with omnictl's command for each.
BYPASSES = {
    "update_weights_from_disk": "push",
    "update_weights_from_tensor": "push",
    "update_weights_from_distributed": "push",
    "init_weights_update_group": "push",
    "weights_checker": "verify",  # one of its actions overwrites the weights
    "pause_generation": "pause",
    "continue_generation": "resume",
}


def enter_stages() -> None:
    """Every stage process that is spawned from now on starts in `stage_main`."""
    from sglang_omni.pipeline import stage_workers

    stage_workers.stage_process_main = stage_main


def stage_main(*args: Any) -> None:
    from sglang_omni.pipeline import stage_workers

    from omnictl_sglang.omni import stage

    stage.install()
    stage_workers.stage_process_main(*args)
