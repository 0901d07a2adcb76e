import pytest

pytest.register_assert_rewrite("tests.system.gateway.site")


@pytest.fixture
def site():
    from tests.system.gateway.site import Site

    with Site() as made:
        yield made


@pytest.fixture(params=["plain", "gateway"])
def connect(request, site):
    """Opens a new connection to these replicas, straight or through the one gateway that they share."""
    gateways = {}

    def connect(*replicas):
        addresses = tuple(replica.where() for replica in replicas)
        if request.param == "plain":
            return site.connect(*addresses)
        if addresses not in gateways:
            gateways[addresses] = site.gateway(*addresses)
        return site.connect(gateways[addresses])

    return connect
