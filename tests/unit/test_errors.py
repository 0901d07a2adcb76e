import re

import grpc

from omnictl import Reason
from tests.helpers.paths import ROOT


def test_the_manual_gives_every_reason_its_code():
    page = (ROOT / "docs/api.md").read_text()
    rows = re.findall(r"^\| `([A-Z_]+)` \| (.+) \|$", page, re.MULTILINE)
    table = {reason: code for code, reasons in rows for reason in re.findall(r"\w+", reasons)}
    assert table == {reason.name: grpc.StatusCode[reason.code].name for reason in Reason}
