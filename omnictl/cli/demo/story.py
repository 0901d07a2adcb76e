"""The demo's steps, which use the public API alone. The demo fails if anything that it claims is untrue."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import omnictl
from omnictl.cli.demo import model as models
from omnictl.cli.demo import replicas
from omnictl.cli.output import say, summary
from omnictl.errors import Error, Reason

QUESTION = "What does omnictl do?"
ANSWER = "It puts a trainer's weights into running engines."
PIRATE_ANSWER = "Arr, it smuggles fresh weights aboard!"

_MAX_STEPS = 60
#: Training ends when each token of the answer leads by this many logits, which rounding to bf16 cannot undo.
_LEAD = 1.0


def run() -> None:
    started = time.monotonic()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="omnictl-demo-") as scratch:
        folder, name = models.download(), models.NAME
        transformers.logging.disable_progress_bar()
        if folder is None:
            say(f"Offline: {name} is not cached and cannot be fetched, so a tiny generated model stands in.")
            folder = models.generate(Path(scratch, "model"), [QUESTION, ANSWER, PIRATE_ANSWER])
            name = "the generated model"
        _heading(f"1. Start two replicas of {name}, in bf16")
        with replicas.starting(folder, 2, Path(scratch)) as served:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            with omnictl.connect(*(replica.address() for replica in served)) as fleet:
                fleet.wait_ready()
                _show(fleet, model, tokenizer, rate=1e-4 if name == models.NAME else 1e-3)
    say(f"\nDone in {time.monotonic() - started:.0f} s. To run a replica of your own: omnictl serve {models.NAME}")


def _show(fleet: omnictl.Fleet, model: Any, tokenizer: Any, rate: float) -> None:
    say(f"   Asked: {QUESTION}")
    _ask(fleet)

    _heading("2. Train in fp32, and push: fleet.update_weights(model)")
    _train(model, tokenizer, ANSWER, rate)
    say(f"   {summary(fleet.update_weights(model))}")
    trained = _ask(fleet)
    _expect(fleet.verify(model).ok, "the replicas do not hold the trainer's weights")
    say("   fleet.verify(model): both hold the trainer's weights.")
    say("   The first update checks a plan against the engine's loader. Later ones replay it:")
    say(f"   {summary(fleet.update_weights(model))}")

    _heading("3. Push a diverged model, with one NaN")
    broken = model.state_dict()
    broken["model.norm.weight"] = broken["model.norm.weight"].index_fill(0, torch.tensor(0), torch.nan)
    try:
        fleet.update_weights(broken)
    except Error as error:
        if error.reason != Reason.NOT_FINITE:
            raise
        say(f"   Refused, {error.reason}: {error}")
    else:
        _expect(False, "an update with NaN was taken")
    _expect(_ask(fleet) == trained, "a refused update changed the answers")

    _heading('4. Train an adapter, and add it: fleet.add_lora("pirate", model)')
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    _train(model, tokenizer, PIRATE_ANSWER, rate=1e-3)
    say(f"   {summary(fleet.add_lora('pirate', model))}")
    say("   A request that names it:")
    _ask(fleet, adapter="pirate")
    say("   A request that does not:")
    _expect(_ask(fleet) == trained, "the adapter changed the base model's answers")


def _train(model: Any, tokenizer: Any, answer: str, rate: float) -> None:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    wanted = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    inputs = torch.tensor([prompt + wanted[:-1]])
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=rate, fused=True)
    started = time.monotonic()
    for step in range(_MAX_STEPS):
        logits = model(input_ids=inputs, logits_to_keep=len(wanted), use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(wanted), reduction="sum")
        best = logits.topk(2)
        say(f"{',' if step else '   loss'} {loss.item():.1f}", end="")
        if best.indices[:, 0].tolist() == wanted and (best.values[:, 0] - best.values[:, 1]).min() > _LEAD:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    say(f" ({step} steps, {time.monotonic() - started:.1f} s)")


def _ask(fleet: omnictl.Fleet, adapter: str | None = None) -> list[str]:
    results = fleet.call("generate", args=(QUESTION,), kwargs={"max_new_tokens": 20, "adapter": adapter})
    for result in results:
        say(f"   {result.replica} at version {result.value['version']}: {' '.join(result.value['text'].split())}")
    return [result.value["text"] for result in results]


def _heading(text: str) -> None:
    say(f"\n{text}", style="bold")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Error(Reason.INTERNAL, f"the demo failed: {otherwise}")
