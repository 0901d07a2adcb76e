"""The trainer's half of the data plane: it checks tensors, and gets them to the workers."""
