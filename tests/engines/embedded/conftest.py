import contextlib

import pytest

import omnictl


@pytest.fixture
def serve():
    """Serves a module until the test ends, and returns its server and a client."""
    with contextlib.ExitStack() as stack:

        def start(module, **settings):
            server = stack.enter_context(omnictl.serve(module, listen="127.0.0.1:0", **settings))
            return server, stack.enter_context(omnictl.connect(server.address, timeout=120))

        yield start
