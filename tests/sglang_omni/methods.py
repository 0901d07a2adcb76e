"""What the tests ask a stage's scheduler, by collective RPC."""


def adapters_held(scheduler):
    return len(scheduler.tp_worker.model_runner.lora_manager.loras)


def kind(scheduler):
    return type(scheduler).__name__
