"""Trainers and engines end with their own exit status, whatever omnictl was doing. Each is a Python of its own."""

import signal

import pytest

from tests.helpers.marks import needs_threads_at_exit
from tests.system.faults.programs import Program
from tests.system.gateway.site import Site, assert_serves, weights

TRAINER = """
from tests.system.gateway.site import weights

fleet = omnictl.connect({address!r})
"""
ENGINE = """
from tests.system.gateway.site import Policy

server = omnictl.serve(Policy(), listen="127.0.0.1:0")
print(server.address, flush=True)
input()
"""
#: What Python 3.12.0 to 3.12.2 do once the main thread has ended.
NO_THREADS_AT_EXIT = """
def refuse(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")

threading._register_atexit(setattr, threading.Thread, "start", refuse)
"""


@pytest.fixture
def site():
    with Site() as made:
        yield made


def run_trainer(address, code, before=""):
    with Program(before, TRAINER.format(address=address), code) as trainer:
        return trainer.finish()


@pytest.mark.parametrize(
    "code",
    [
        "with fleet: fleet.update_weights(weights(1), transport='gloo')",
        "fleet.update_weights(weights(1), transport='gloo')",
        pytest.param("fleet.start_update(weights(1), transport='gloo')", marks=needs_threads_at_exit),
        "fleet.update_weights(iter(weights(1).items()))",
    ],
    ids=["closed", "left open", "in the background", "a generator on one host"],
)
def test_a_trainer_exits_after_an_update(site, code):
    replica = site.replica()
    assert run_trainer(replica.address, code) == (0, "")
    assert_serves(replica, 1, weights(1))


def test_a_trainer_exits_in_an_update(site):
    replica = site.replica()
    code = """
        def tensors():
            yield from list(weights(2).items())[:2]
            sys.exit(3)

        fleet.update_weights(weights(1), transport="gloo")
        fleet.update_weights(tensors(), transport="gloo")
    """
    assert run_trainer(replica.address, code) == (3, "")
    assert_serves(replica, 1, weights(1))


@needs_threads_at_exit
def test_a_trainers_own_exit_handler_can_still_update(site):
    replica = site.replica()
    handler = "atexit.register(lambda: fleet.update_weights(weights(1), transport='gloo'))"
    assert run_trainer(replica.address, "", before=handler) == (0, "")
    assert_serves(replica, 1, weights(1))


@pytest.mark.parametrize("ending", ["server.close()", "pass"], ids=["closed", "left open"])
def test_an_engine_exits_while_an_update_is_prepared(site, ending):
    with Program(ENGINE, ending) as engine:
        fleet = site.connect(engine.stdout.readline().strip())
        with fleet.prepare(weights(1), transport="gloo"):
            assert engine.finish() == (0, "")


def test_a_frozen_engine_does_not_keep_a_trainer_from_exiting():
    with Program(ENGINE) as engine:
        address = engine.stdout.readline().strip()
        code = f"""
            fleet.update_weights(weights(1), transport="gloo")
            os.kill({engine.pid}, {signal.SIGSTOP.value})
        """
        assert run_trainer(address, code) == (0, "")


def test_a_thread_that_cannot_end_does_not_keep_a_process_from_exiting():
    code = """
        omnictl.shutdown.EXIT_SECONDS = 0.1
        omnictl.shutdown.start_thread("omnictl-stuck", threading.Event().wait)
    """
    with Program(code) as program:
        assert program.finish() == (0, "still running: ['omnictl-stuck']\n")


def test_a_forked_child_does_not_close_what_is_its_parents():
    code = """
        class Held:
            def close(self):
                print("closed by the", "parent" if os.getpid() == parent else "child", file=sys.stderr)

        held, parent = Held(), os.getpid()
        omnictl.shutdown.close_at_exit(held, Held.close)
        if os.fork():
            os.wait()
    """
    with Program(code) as program:
        assert program.finish() == (0, "closed by the parent\n")


class TestWithoutNewThreadsAtExit:
    def test_a_trainer_exits(self, site):
        replica = site.replica()
        code = "fleet.update_weights(weights(1), transport='gloo')"
        assert run_trainer(replica.address, code, before=NO_THREADS_AT_EXIT) == (0, "")
        assert_serves(replica, 1, weights(1))

    def test_a_background_update_fails_and_leaves_the_replica_serving(self, site):
        replica = site.replica()
        code = """
            fleet.start_update(weights(1), transport="gloo", progress=lambda *_: threading.main_thread().join())
        """
        status, errors = run_trainer(replica.address, code, before=NO_THREADS_AT_EXIT)
        [error] = errors.splitlines()
        assert status == 0 and "failed in the background" in error and "can't create new thread" in error
        assert_serves(replica, 0, weights(0))

    def test_an_engine_exits_while_an_update_is_prepared(self, site):
        with Program(NO_THREADS_AT_EXIT, ENGINE) as engine:
            fleet = site.connect(engine.stdout.readline().strip())
            with fleet.prepare(weights(1), transport="gloo"):
                assert engine.finish() == (0, "")

    def test_an_engine_exits_though_a_call_arrives(self):
        code = """
            import contextlib, grpc

            @atexit.register
            def probe():
                with grpc.insecure_channel(server.address) as channel, contextlib.suppress(grpc.RpcError):
                    channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=1)
        """
        with Program(NO_THREADS_AT_EXIT, ENGINE, code) as engine:
            assert engine.finish() == (0, "")
