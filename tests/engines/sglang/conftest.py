"""Each class has an engine, which its `launch(folder)` starts. One runs at a time, since idle schedulers poll."""

import contextlib
import os
import signal

import pytest


@pytest.fixture(scope="class")
def started(request, tmp_path_factory):
    subject = request.cls.launch(tmp_path_factory.mktemp(request.cls.__name__))
    yield subject
    with contextlib.suppress(ProcessLookupError):  # SGLang's own shutdown takes up to ten seconds.
        os.killpg(subject.process.pid, signal.SIGKILL)
    subject.process.stop()


@pytest.fixture(scope="class")
def subject(started):
    started.process.wait_until(started.ready)
    return started
