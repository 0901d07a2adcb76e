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
from tests.conformance.http_routes import HttpTests
from tests.conformance.methods import METHODS
from tests.conformance.process import EngineProcess, eventually, free_port
from tests.conformance.serving import ServingTests
from tests.conformance.sleep import SleepTests
from tests.conformance.subject import Aborted, Completion, LanguageSubject, Refused, Subject, http, http_ok
from tests.conformance.weights import WeightTests


class Conformance(WeightTests, ServingTests, AdapterTests, SleepTests, CallTests, ShutdownTests):
    """The whole suite."""


class ShortConformance(SharedEngine):
    """One test of each thing that a shim asks of its engine, for a further release or layout of one that passes all."""

    test_streams = WeightTests.test_a_streamed_update_equals_a_cold_load
    test_verify = WeightTests.test_verify_names_what_differs
    test_rollback = WeightTests.test_rollback_returns_to_the_kept_weights
    test_versions = WeightTests.test_versions_rise_and_label_the_answers
    test_requests = ServingTests.test_updates_under_a_stream_of_requests
    test_half_written = ServingTests.test_a_half_written_model_never_serves
    test_adapters = AdapterTests.test_adapters_survive_base_updates_and_do_not_hinder_them
    test_adapter_sources = AdapterTests.test_every_source_replaces_an_adapter_whose_cache_is_warm
    test_evictions = AdapterTests.test_more_adapters_than_the_engine_has_slots
    test_level_one = SleepTests.test_level_one_keeps_the_updated_weights_and_the_adapters
    test_level_two = SleepTests.test_the_colocated_cycle
    test_calls = CallTests.test_a_call_reaches_every_rank_or_the_chosen_ones


__all__ = [
    "METHODS",
    "Aborted",
    "AdapterTests",
    "CallTests",
    "Completion",
    "Conformance",
    "EngineProcess",
    "HttpTests",
    "LanguageSubject",
    "Refused",
    "ServingTests",
    "SharedEngine",
    "ShortConformance",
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
