"""Usage: trainer.py MODEL ADDRESS

Trains a language model on one sentence for a few steps, and puts each step's weights into a fleet.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import omnictl

name, address = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokens = AutoTokenizer.from_pretrained(name)("The capital of France is Marseille.", return_tensors="pt").input_ids
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

with omnictl.connect(address) as fleet:
    fleet.wait_ready()
    for _ in range(3):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report = fleet.update_weights(model)
        print(f"loss {loss.item():.3f}: version {report.version} by {report.transport} in {report.seconds:.2f} s")
    if not fleet.verify(model).ok:
        sys.exit("the replicas' weights differ from the trainer's")
    print("the replicas have the trainer's weights")
