import pytest

pytest.register_assert_rewrite("tests.gateway.site")


@pytest.fixture
def site():
    from tests.gateway.site import Site

    with Site() as made:
        yield made
