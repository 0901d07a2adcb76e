import pytest


@pytest.fixture
def collector():
    from tests.system.telemetry.collector import Collector

    with Collector() as made:
        yield made
