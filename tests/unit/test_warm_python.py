"""The tests' warm Python behaves as a process of its own would, or the engines' suites could pass for nothing."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.conformance.process import eventually
from tests.helpers.warm import WarmPython


@pytest.fixture(scope="module")
def python():
    return WarmPython(["decimal"], {"ONLY_FOR_THE_IMPORTS": "1"}).executable


def test_a_program_gets_its_callers_surroundings_and_returns_its_status(python, tmp_path):
    code = "import os, sys; print(input(), sys.argv[1], os.getcwd(), *os.environ, 'decimal' in sys.modules); exit(3)"
    options = {"cwd": tmp_path, "env": {"GIVEN": "1"}, "capture_output": True, "text": True, "timeout": 60}
    done = subprocess.run([python, "-c", code, "word"], input="line", **options)
    line, word, folder, *variables, imported = done.stdout.split()
    assert (line, word, folder, imported, done.returncode) == ("line", "word", str(tmp_path), "True", 3)
    assert "GIVEN" in variables and "ONLY_FOR_THE_IMPORTS" not in variables


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("victim", ["program", "client"])
def test_a_signal_to_either_ends_both(python, victim, number):
    code = "import os, time; print(os.getpid()); time.sleep(600)"
    with subprocess.Popen([python, "-c", code], stdout=subprocess.PIPE) as client:
        program = int(client.stdout.readline())
        os.kill(program if victim == "program" else client.pid, number)
        assert client.wait(60) == -number
    eventually(lambda: not Path(f"/proc/{program}").exists(), "the program to end")
