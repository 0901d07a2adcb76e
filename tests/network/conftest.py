import pytest

from tests.network.hosts import network


@pytest.fixture(scope="session")
def hosts():
    """The trainer's, then three more."""
    with network(4) as made:
        yield made
