"""What the tests ask of a stage's scheduler, by collective RPC, to make rare timings certain."""

import threading
from pathlib import Path

from tests.conformance.process import DEADLINE


def await_abort_before_freeing(scheduler, folder):
    """The next request that ends keeps its KV until an abort has reached the stage."""
    checkpoint, abort, aborted = scheduler.tree_cache.checkpoint, scheduler.abort, threading.Event()

    def hold(request, **options):
        if request.finished():
            scheduler.tree_cache.checkpoint = checkpoint
            Path(folder, "entered").touch()
            assert aborted.wait(DEADLINE)
        return checkpoint(request, **options)

    def announce(request_id):
        scheduler.abort = abort
        abort(request_id)
        aborted.set()

    scheduler.tree_cache.checkpoint, scheduler.abort = hold, announce


def crash_before_the_next_message(scheduler):
    """The scheduler's loop fails as soon as a message waits for it."""

    def crash():
        if not scheduler.admin_queue.empty():
            raise RuntimeError("told to crash")

    scheduler.process_admin_requests = crash
