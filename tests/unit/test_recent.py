from omnictl.recent import Recent


def test_the_key_that_was_assigned_longest_ago_is_dropped():
    recent = Recent(2)
    recent["a"] = 1
    recent["b"] = 2
    recent["a"] = 3
    assert recent["b"] == 2
    recent["c"] = 4
    assert list(recent.items()) == [("a", 3), ("c", 4)]
