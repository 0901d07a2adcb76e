"""Draws docs/speed.svg from the first table of docs/benchmarks.md: `python -m benchmarks.chart`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

_DOCS = Path(__file__).parents[1] / "docs"
#: The table's rows that are drawn, with their labels.
_BARS = {
    "A mapping, `resident=True`": "omnictl, resident=True",
    "**A generator**": "omnictl, by default",
    "verl": "verl",
    "vLLM's own `ipc` transfer": "vLLM's own",
}
_MODELS = {"Dense": "Dense, 399 tensors", "MoE": "MoE, 4,719 tensors"}
_LEFT, _WIDTH, _ROW = 170, 400, 22


def medians() -> dict[tuple[str, str], float]:
    """By model and method. A row with no model belongs to the model above it."""
    page = (_DOCS / "benchmarks.md").read_text()
    table = page[page.index("| Model |") :].partition("\n\n")[0]
    found, model = {}, ""
    for line in table.splitlines()[2:]:
        named, method, time = (cell.strip() for cell in line.split("|")[1:4])
        model = named or model
        if model in _MODELS and method in _BARS:
            found[model, method] = float(time.split()[0].replace(",", ""))
    return found


def lines(times: dict[tuple[str, str], float]) -> Iterator[str]:
    yield '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 275" font-family="sans-serif" font-size="13">'
    yield '<rect width="640" height="275" fill="white"/>'
    yield '<text x="10" y="20">16 GB of bf16 into vLLM on one H200, from a trainer on the same GPU</text>'
    top = 36
    for model, title in _MODELS.items():
        yield f'<text x="10" y="{top + 13}" font-weight="bold">{title}</text>'
        for method, label in _BARS.items():
            top += _ROW
            time = times[model, method]
            length = round(_WIDTH * time / max(times.values()))
            colour = "#1f6fb2" if label.startswith("omnictl") else "#999999"
            yield f'<text x="{_LEFT - 8}" y="{top + 13}" text-anchor="end">{label}</text>'
            yield f'<rect x="{_LEFT}" y="{top}" width="{length}" height="{_ROW - 5}" fill="{colour}"/>'
            yield f'<text x="{_LEFT + length + 6}" y="{top + 13}">{time:.0f} ms</text>'
        top += _ROW + 8
    yield "</svg>"


if __name__ == "__main__":
    (_DOCS / "speed.svg").write_text("".join(f"{line}\n" for line in lines(medians())))
