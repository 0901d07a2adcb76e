"""The gateway: omnictl.v1 at one address for a whole fleet. It keeps no tensors, and nothing that outlives it."""
