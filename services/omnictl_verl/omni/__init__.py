"""verl-omni's diffusion rollout, with omnictl carrying the weights: see docs/verl-omni.md."""
