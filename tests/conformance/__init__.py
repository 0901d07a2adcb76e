"""The promises that every engine keeps, judged by its outputs. docs/adding-an-engine.md says how to run them.

    class TestMyEngine(Conformance):
        @pytest.fixture(scope="class")
        def subject(self, tmp_path_factory):
            with EngineProcess([...], log=tmp_path_factory.mktemp("engine") / "log") as process:
                yield MySubject(...)

The tests of a class share one engine, started from weights "a" with `METHODS` listed. Tests that a subclass adds get
the fixtures `subject` and `fleet` too. Each part of the suite can also be subclassed alone.
"""

from tests.conformance.adapters import AdapterTests
from tests.conformance.base import SharedEngine, Traffic, refusal
from tests.conformance.calls import CallTests, ShutdownTests
from tests.conformance.methods import METHODS
from tests.conformance.process import EngineProcess, eventually, free_port
from tests.conformance.serving import ServingTests
from tests.conformance.sleep import SleepTests
from tests.conformance.subject import Aborted, Completion, LanguageSubject, Refused, Subject, http, http_ok
from tests.conformance.weights import WeightTests


class Conformance(WeightTests, ServingTests, AdapterTests, SleepTests, CallTests, ShutdownTests):
    """The whole suite."""


__all__ = [
    "METHODS",
    "Aborted",
    "AdapterTests",
    "CallTests",
    "Completion",
    "Conformance",
    "EngineProcess",
    "LanguageSubject",
    "Refused",
    "ServingTests",
    "SharedEngine",
    "ShutdownTests",
    "SleepTests",
    "Subject",
    "Traffic",
    "WeightTests",
    "eventually",
    "free_port",
    "http",
    "http_ok",
    "refusal",
]
