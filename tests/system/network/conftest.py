import pytest

from tests.system.network.hosts import network

pytest.register_assert_rewrite("tests.system.network.pairs", "tests.system.network.transfers")


@pytest.fixture(scope="session")
def hosts():
    """The trainer's, then eight more."""
    with network(9) as made:
        yield made


@pytest.fixture
def world(hosts):
    from tests.system.network.transfers import World

    with World(hosts) as made:
        yield made
