"""Each class has an engine, which its `launch(folder)` starts. Start-up is most of the time, so all start at once."""

import contextlib
import os
import signal
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def launched(request, tmp_path_factory):
    ours = (item.cls for item in request.session.items if item.cls and item.path.parent == Path(__file__).parent)
    with contextlib.ExitStack() as stack:
        subjects = {}
        for cls in dict.fromkeys(ours):
            subjects[cls] = cls.launch(tmp_path_factory.mktemp(cls.__name__))
            stack.enter_context(subjects[cls].process)
        yield subjects


@pytest.fixture(scope="class")
def started(request, launched):
    subject = launched[request.cls]
    yield subject
    with contextlib.suppress(ProcessLookupError):  # SGLang's own shutdown takes up to ten seconds.
        os.killpg(subject.process.pid, signal.SIGKILL)
    subject.process.stop()


@pytest.fixture(scope="class")
def subject(started):
    started.process.wait_until(started.ready)
    return started
