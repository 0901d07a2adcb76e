"""Runs examples/grpo.py on vLLM and SGLang, and draws docs/grpo.svg: `python -m tests.trainers.callback.curves`."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

import tests.helpers.environment  # noqa: F401  (switches off usage reports, which TRL reads at import)
from examples import grpo
from tests import models
from tests.engines.sglang import subject as sglang
from tests.engines.vllm import subject as vllm
from tests.helpers.paths import ROOT, VENVS

STEPS = 30
#: The run without a sync goes first, while the engines hold the checkpoint.
RUNS = {"no sync": ("#888888", "--no-sync"), "full weights": ("#1f77b4",), "adapter": ("#d95f02", "--lora")}


def run(on_vllm, on_sglang, steps, *flags):
    """What the example reports at each step."""
    servers = [on_vllm.address, on_sglang.address, "--vllm", on_vllm.url, "--sglang", on_sglang.url]
    records = []
    grpo.train(grpo.parse([str(models.checkpoint("llama", "a")), *servers, f"--steps={steps}", *flags]), records.append)
    return records


def errors(records):
    return [error for record in records for error in record["logprob_error"].values()]


def plot(runs):
    def x(step):
        return round(50 + 480 * step / STEPS, 1)

    def y(reward):
        return round(250 - 230 * reward, 1)

    yield '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 295" font-family="sans-serif" font-size="13">'
    yield '<rect width="640" height="295" fill="white"/>'
    for reward in (0, 0.25, 0.5, 0.75, 1):
        yield f'<path d="M{x(0)} {y(reward)}H{x(STEPS)}" stroke="#dddddd"/>'
        yield f'<text x="{x(0) - 6}" y="{y(reward) + 4}" text-anchor="end">{reward}</text>'
    for step in range(0, STEPS + 1, 5):
        yield f'<text x="{x(step)}" y="268" text-anchor="middle">{step}</text>'
    yield f'<text x="{x(STEPS / 2)}" y="288" text-anchor="middle">step</text>'
    yield f'<text transform="translate(13 {y(0.5)}) rotate(-90)" text-anchor="middle">mean reward</text>'
    for place, (name, records) in enumerate(runs.items()):
        points, colour = " ".join(f"{x(record['step'])},{y(record['reward'])}" for record in records), RUNS[name][0]
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield f'<text x="{x(STEPS) + 10}" y="{y(0.5) - 20 * (place - 1)}" fill="{colour}">{name}</text>'
    yield "</svg>"


def draw(engines):
    runs = {name: run(*engines, STEPS, *flags) for name, (_, *flags) in RUNS.items()}
    (ROOT / "docs/grpo.svg").write_text("".join(f"{line}\n" for line in plot(runs)))
    for name, records in runs.items():
        first, last = records[0]["reward"], sum(record["reward"] for record in records[-5:]) / 5
        print(f"{name}: reward {first:.2f}, then {last:.2f}; largest log-probability error {max(errors(records)):.1e}")


if __name__ == "__main__":
    models.checkpoint("llama", "a")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        starts = [vllm.start(folder, venv=VENVS / "vllm"), sglang.start(folder, venv=VENVS / "sglang", cold=True)]
        draw(list(pool.map(stack.enter_context, starts)))
