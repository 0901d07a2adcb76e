"""The Python client. Only the modules that handle tensors import torch, and they are loaded when needed."""
