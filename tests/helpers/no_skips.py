"""A pytest plugin (`-p tests.helpers.no_skips`): with CI=true, a skip outside tests/gpu is a failure."""

import os

import pytest


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _strict((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _strict((yield))


def _strict(report):
    may_skip = os.environ.get("CI") != "true" or report.nodeid.split("/")[:2] == ["tests", "gpu"]
    if report.skipped and not may_skip and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr[-1]}"
    return report
