"""What every page shows exists, also where it needs an engine that this suite does not start."""

import ast
import inspect
import re
import shlex

import pytest

import omnictl
from omnictl.cli import _parser
from omnictl.client.fleet import Fleet
from tests.system.manual.pages import FENCE, PAGES, ROOT, blocks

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
                    inspect.signature(function).bind_partial(**{word.arg: None for word in keywords if word.arg})


def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", (ROOT / page).read_text()))
    targets = [target for target in re.findall(r"\]\(([^)#\s]+)", prose) if "://" not in target]
    assert not [target for target in targets if not ((ROOT / page).parent / target).exists()]
