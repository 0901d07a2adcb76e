import contextlib

import pytest

from omnictl.transport.gloo import Gloo
from tests.network.groups import GroupTests, Member
from tests.network.hosts import Actor


class TestGloo(GroupTests):
    @pytest.fixture
    def member(self, hosts):
        with contextlib.ExitStack() as stack:
            yield lambda number: stack.enter_context(Actor(hosts[number], Member, Gloo, "cpu"))
