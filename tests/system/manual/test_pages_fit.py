"""What every page shows exists, also where it needs an engine that this suite does not start."""

import ast
import inspect
import re
import shlex

import pytest

import omnictl
from omnictl.cli import _parser
from omnictl.client.fleet import Fleet
from omnictl.shim import Settings
from tests.helpers.paths import ROOT
from tests.system.manual.pages import FENCE, PAGES, blocks

pytestmark = pytest.mark.parametrize("page", PAGES)


def test_commands_parse(page):
    for block in blocks(page):
        if block.language == "sh":
            for line in re.findall(r"^(?:\w+=\S+ +)*omnictl ([^|&;<>\n]*)", block.code.replace("\\\n", " "), re.M):
                words = shlex.split(line, comments=True)
                if "--help" not in words and words != ["--version"]:
                    assert callable(_parser().parse_args(words).run)


def test_python_calls_name_real_functions_and_arguments(page):
    owners = {"omnictl": omnictl, "fleet": Fleet}
    for block in blocks(page):
        for node in ast.walk(ast.parse(block.code if block.language == "python" else "", block.place)):
            match node:
                case ast.Call(ast.Attribute(ast.Name(owner), name), _, keywords) if owner in owners:
                    function = getattr(owners[owner], name)
                    if function in (omnictl.attach, omnictl.serve):  # These pass any keyword on.
                        function = Settings
                    inspect.signature(function).bind_partial(**{word.arg: None for word in keywords if word.arg})


def anchors(file):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", file.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", (ROOT / page).read_text()))
    for target in re.findall(r"\]\((?!\w+://)([^)\s]+)", prose):
        path, _, anchor = target.partition("#")
        file = (ROOT / page).parent / path if path else ROOT / page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), target
