"""Collects the result of on_ray.py, which conftest.py has started."""

import pytest

from tests.conformance import eventually


@pytest.mark.timeout(1260)
def test_the_suite_passes_on_rays_actors(ray_run):
    eventually(lambda: not ray_run.alive, f"the tests that write to {ray_run.log}", seconds=1200, interval=0.5)
    assert ray_run.tail().endswith("exit status 0\n"), ray_run.tail(30000)
