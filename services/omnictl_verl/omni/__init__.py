"""verl-omni's rollouts, with omnictl carrying the weights: see docs/verl-omni.md."""
