"""Makes PyPI's torchvision, which is built for CUDA, importable beside a CPU build of torch.

Its C library does not load there, and its import then fails on two operators that the library would have declared.
SGLang imports torchvision before any plugin, so this runs from a .pth file.
"""

import sys


class DeclareOperators:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torchvision._meta_registrations":
            return
        import torch

        for operator in ("nms", "qnms"):
            if not hasattr(torch.ops.torchvision, operator):
                torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")


sys.meta_path.insert(0, DeclareOperators)
