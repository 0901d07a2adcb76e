"""Settings for every test: no network, few threads, and engine-ending tests last."""

import itertools

import pytest

import tests.helpers.environment  # noqa: F401

pytest.register_assert_rewrite("tests.conformance")


def pytest_configure(config):
    config.addinivalue_line("markers", "ends_engine: kills the engine that its class shares, so runs last in the class")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for _, siblings in itertools.groupby(items, key=lambda item: item.parent)
        for item in sorted(siblings, key=lambda item: item.get_closest_marker("ends_engine") is not None)
    ]
