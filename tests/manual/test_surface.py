from tests.manual.surface import RECORD, surface


def test_nothing_that_was_promised_is_gone():
    promised = RECORD.read_text().splitlines()
    assert "omnictl.connect" in promised
    gone = sorted(set(promised) - set(surface()))
    assert not gone, "\n".join([*gone, "If this break is meant, run: python -m tests.manual.surface"])
