"""What deltas promise. A subclass gives the `device` and the `transport`."""

import contextlib

import pytest
import torch

import omnictl
from tests.conformance.transfers import MIXED
from tests.helpers.toy import Toy, assert_holds, random_like

SPECS = {**MIXED, "wide": ((300, 400), torch.bfloat16, 1), "tall": ((401, 300), torch.bfloat16, 0)}
FULL = 2 * (300 * 400 + 401 * 300)


def step(tensors, share=0.01):
    """Changes about `share` of the large tensors, and all of two small ones. Returns how many elements changed."""
    count = 0
    for name in ("wide", "tall"):
        chosen = torch.rand(tensors[name].shape, device=tensors[name].device) < share
        tensors[name][chosen] = -tensors[name][chosen]
        count += int(chosen.sum())
    tensors["scalar"] += 1
    tensors["bytes63"] += 1
    return count + 64


class DeltaTests:
    device = "cpu"
    transport = "auto"

    @contextlib.contextmanager
    def started(self, replicas=1, **options):
        """Gives replicas at a first version, the trainer's fp32 tensors, and a function that sends those."""
        masters = {n: (spec[0], torch.float32 if spec[1] == torch.bfloat16 else spec[1]) for n, spec in SPECS.items()}
        with contextlib.ExitStack() as stack:
            toys = [stack.enter_context(Toy(SPECS, 2, self.device)) for _ in range(replicas)]
            fleet = stack.enter_context(omnictl.connect(*(toy.address for toy in toys), timeout=60))
            tensors = random_like(masters, 0, self.device)

            def send():
                report = fleet.update_weights(tensors, delta=True, transport=self.transport, **options)
                for toy in toys:
                    assert_holds(toy.address, SPECS, tensors)
                return report.wire_bytes

            assert send() > FULL
            yield toys, tensors, send

    @pytest.mark.parametrize("budget", [None, 100_000])
    def test_a_delta_is_exact_and_costs_about_three_bytes_a_change(self, budget):
        with self.started(2, max_staging_bytes=budget) as (_, tensors, send):
            for _ in range(3):
                changed = step(tensors)
                assert send() < 3.15 * changed + 1000
            assert send() < 1000

    def test_a_dense_change_goes_whole_and_the_next_is_a_delta_again(self):
        with self.started() as (_, tensors, send):
            step(tensors, 0.6)
            assert FULL < send() < 1.1 * FULL
            step(tensors)
            assert send() < FULL / 20

    def test_a_replica_on_another_base_gets_whole_tensors(self):
        with self.started(2) as (toys, tensors, send):
            with omnictl.connect(toys[1].address) as other:
                other.update_weights(random_like(SPECS, 9))
            step(tensors)
            assert send() > FULL
            step(tensors)
            assert send() < FULL / 20

    def test_a_refused_delta_does_not_become_the_base(self):
        with self.started() as (_, tensors, send):
            step(tensors)
            tensors["single"][0] = torch.nan
            with pytest.raises(omnictl.Error, match="NaN in single"):
                send()
            tensors["single"][0] = 1
            send()

    def test_a_damaged_base_shows_in_the_digest(self):
        with self.started() as (toys, _, send):
            model = toys[0].models[1]
            getattr(model.module, model.keys["tall"])[0, 0] += 1
            with pytest.raises(omnictl.Error) as caught:
                send()
            assert caught.value.reason == "DIGEST_MISMATCH" and "tall" in str(caught.value)
            assert toys[0].replica.not_ready
            assert send() > FULL
