"""A module whose answer shows exactly which weights and adapter it holds, and the files of both."""

import json

import torch
from safetensors.torch import save_file

CONFIG = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["first"]}


class Policy(torch.nn.Module):
    def __init__(self, value, width=4):
        super().__init__()
        self.first = torch.nn.Linear(width, width, bias=False)
        self.second = torch.nn.Linear(width, width, bias=False)
        torch.nn.init.constant_(self.first.weight, value)
        torch.nn.init.constant_(self.second.weight, 10 * value)

    def answer(self):
        unit = torch.eye(4)[0]
        return [self.first(unit)[0].item(), self.second(unit)[0].item()]

    def echo(self, *args, **kwargs):
        return [args, kwargs]

    def blob(self):
        return b"\x00\xff"

    def fail(self):
        raise ValueError("as asked")


def output(value, adapted=False):
    return [value + 2 * adapted, 10 * value]


def save_checkpoint(folder, value, width=4, only=""):
    folder.mkdir()
    tensors = {name: tensor for name, tensor in Policy(value, width).state_dict().items() if name.startswith(only)}
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_adapter(folder, config=True):
    folder.mkdir()
    pair = {"lora_A": torch.ones(1, 4), "lora_B": torch.ones(4, 1)}
    save_file({f"base_model.model.first.{k}.weight": v for k, v in pair.items()}, folder / "adapter_model.safetensors")
    if config:
        (folder / "adapter_config.json").write_text(json.dumps(CONFIG))
    return folder
