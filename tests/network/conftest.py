import pytest

from tests.network.hosts import network

pytest.register_assert_rewrite("tests.network.pairs", "tests.network.transfers")


@pytest.fixture(scope="session")
def hosts():
    """The trainer's, then eight more."""
    with network(9) as made:
        yield made


@pytest.fixture
def world(hosts):
    from tests.network.transfers import World

    with World(hosts) as made:
        yield made
