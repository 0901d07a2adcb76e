"""Measures deltas after real optimizer steps: SmolLM2 in fp32 with AdamW, sent over gloo to an engine in bf16.

python -m benchmarks.network_steps [--steps N] [--learning-rate RATE]

It trains on this repository's manual.
"""

from __future__ import annotations

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import omnictl
from tests.helpers.paths import ROOT

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH, _TOKENS = 2, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    args = parser.parse_args()
    text = "\n".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(_MODEL)(text, verbose=False).input_ids)
    batches = tokens[: args.steps * _BATCH * _TOKENS].view(args.steps, _BATCH, _TOKENS)
    model, engine = (
        AutoModelForCausalLM.from_pretrained(_MODEL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    with omnictl.serve(engine, listen="127.0.0.1:0") as server, omnictl.connect(server.address) as fleet:
        full = fleet.update_weights(model, delta=True, transport="gloo").wire_bytes
        print("| Step | Changed | Bytes a change | Share of a full update |\n| --- | --- | --- | --- |")
        for step, batch in enumerate(batches, 1):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            changed = _differing(model, engine)
            sent = fleet.update_weights(model, delta=True, transport="gloo").wire_bytes
            if _differing(model, engine):
                raise SystemExit("the engine does not hold the trainer's weights")
            share = changed / sum(parameter.numel() for parameter in model.parameters())
            print(f"| {step} | {share:.2%} | {sent / changed:.2f} | {sent / full:.1%} |", flush=True)


def _differing(model: torch.nn.Module, engine: torch.nn.Module) -> int:
    pairs = zip(model.parameters(), engine.parameters(), strict=True)
    return sum(
        int((new.detach().bfloat16().view(torch.int16) != old.detach().view(torch.int16)).sum()) for new, old in pairs
    )


if __name__ == "__main__":
    main()
