"""The manual's pages and their code blocks."""

import re
import textwrap
from typing import NamedTuple

from tests.helpers.paths import ROOT

PAGES = sorted(
    str(page.relative_to(ROOT))
    for glob in ("README.md", "CONTRIBUTING.md", "docs/**/*.md", "examples/**/*.md")
    for page in ROOT.glob(glob)
)

FENCE = re.compile(r"^( *<!-- run -->\n)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    place: str
    #: Whether `<!-- run -->` stands on the line above it.
    runs: bool
    language: str
    code: str


def blocks(page):
    text = (ROOT / page).read_text()
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start(3)) + 1
        language = "sh" if found[2] == "bash" else found[2]
        yield Block(f"{page}:{line}", bool(found[1]), language, textwrap.dedent(found[3]))
