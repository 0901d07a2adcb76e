import pytest

from tests.system.network.hosts import nccl_host


@pytest.fixture
def own_host(monkeypatch):
    """NCCL reads these once, so this process stays the host that its first test made it."""
    for name, value in {**nccl_host(), "NCCL_HOSTID": "tests"}.items():
        monkeypatch.setenv(name, value)
