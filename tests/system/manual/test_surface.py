import re

import pytest

from tests.helpers.paths import ROOT
from tests.system.manual.pages import PAGES
from tests.system.manual.surface import RECORD, shown, surface

PROMISED = set(RECORD.read_text().splitlines())


@pytest.fixture(scope="module")
def offered():
    return set(surface())


def test_nothing_that_was_promised_is_gone(offered):
    assert "omnictl.connect" in PROMISED
    gone = sorted(PROMISED - offered)
    assert not gone, "\n".join([*gone, "Users rely on these. Put them back."])


def test_all_that_the_manual_shows_is_promised(offered):
    new = sorted(shown(offered) - PROMISED)
    assert not new, "\n".join([*new, "Take these out of the manual, or promise them for ever with `make promise`."])


@pytest.mark.parametrize("page", PAGES)
def test_the_manual_has_users_import_and_set_only_what_is_promised(page):
    text = (ROOT / page).read_text()
    # `buf breaking` keeps the promise for omnictl.v1.
    imports = re.findall(r"^ *from (omnictl(?!\.v1)[\w.]*) import ([\w, ]+)$", text, re.MULTILINE)
    names = {f"{home}.{name.strip()}" for home, listed in imports for name in listed.split(",")}
    names |= {f"variable {name}" for name in re.findall(r"\bOMNICTL_(?!TEST_)\w*[A-Z]\b", text)}
    assert names <= PROMISED
