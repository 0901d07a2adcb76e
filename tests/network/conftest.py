import pytest

from tests.network.hosts import network

pytest.register_assert_rewrite("tests.network.groups", "tests.network.transfers")


@pytest.fixture(scope="session")
def hosts():
    """The trainer's, then three more."""
    with network(4) as made:
        yield made


@pytest.fixture
def world(hosts):
    from tests.network.transfers import World

    with World(hosts) as made:
        yield made
