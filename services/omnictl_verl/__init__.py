"""verl's rollouts, with omnictl carrying the weights. They are chosen by configuration: see docs/verl.md."""

#: The values of `rollout.name`.
ROLLOUT, SGLANG_ROLLOUT, OMNI_ROLLOUT = "omnictl_vllm", "omnictl_sglang", "omnictl_vllm_omni"
#: The value of `rollout.checkpoint_engine.backend` for standalone rollouts.
BACKEND = "omnictl"
