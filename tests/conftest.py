"""Settings for every test: no network, few threads, and engine-ending tests last."""

import itertools
import os

import pytest

pytest.register_assert_rewrite("tests.conformance")

for name, value in {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_NO_USAGE_STATS": "1",
}.items():
    os.environ.setdefault(name, value)


def pytest_configure(config):
    config.addinivalue_line("markers", "ends_engine: kills the engine that its class shares, so runs last in the class")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for _, siblings in itertools.groupby(items, key=lambda item: item.parent)
        for item in sorted(siblings, key=lambda item: item.get_closest_marker("ends_engine") is not None)
    ]
