"""The layouts of large runs: attention cut by requests with experts cut by ranks, and whole copies of a model."""

from tests.conformance import CallTests, ServingTests, SharedEngine, SleepTests, WeightTests
from tests.engines.sglang.subject import FORK, NO_ADAPTERS, completion, server


class Layout(SharedEngine):
    test_streams = WeightTests.test_a_streamed_update_equals_a_cold_load
    test_verify = WeightTests.test_verify_names_what_differs
    test_requests = ServingTests.test_updates_under_a_stream_of_requests
    test_level_two = SleepTests.test_the_colocated_cycle
    test_calls = CallTests.test_a_call_reaches_every_rank_or_the_chosen_ones

    def test_each_group_of_ranks_has_the_update_and_none_of_the_old_cache(self, subject, fleet):
        for weights in "ab":
            version = fleet.update_weights(subject.tensors(weights), in_flight="keep").version
            for group in (0, 1):
                answer = completion(subject.post(routed_dp_rank=group))
                assert subject.matches(answer, weights) and subject.label(answer) == version


class TestAttention(Layout):
    @staticmethod
    def launch(folder):
        layout = {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}
        return server(folder, "moe", env=FORK, **NO_ADAPTERS, **layout)


class TestCopies(Layout):
    @staticmethod
    def launch(folder):
        return server(folder, env=FORK, dp_size=2)
