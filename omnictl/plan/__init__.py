"""Where each checkpoint tensor goes in a rank's model, learnt by tracing the engine's own loader."""
