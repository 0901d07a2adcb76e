"""verl's vLLM rollout, with omnictl carrying the weights. It is chosen by configuration: see docs/verl.md."""

#: The value of `rollout.name`.
ROLLOUT = "omnictl_vllm"
#: The value of `rollout.checkpoint_engine.backend` for standalone rollouts.
BACKEND = "omnictl"
