"""What every transport promises about values. A subclass gives the `device` and the `options` of an update."""

import contextlib
import random
import threading

import pytest
import torch

import omnictl
from omnictl.tensors.copy import Copier
from tests.conformance.base import refusal
from tests.helpers.toy import Toy, assert_holds, random_like

MIXED = {
    "flag": ((1,), torch.bool),
    "half": ((5,), torch.bfloat16),
    "single": ((2,), torch.float32),
    "eighth": ((3,), torch.float8_e4m3fn),
    "count": ((1,), torch.int64),
    "scalar": ((), torch.float32),
    "empty": ((0, 4), torch.float32),
    **{f"bytes{size}": ((size,), torch.uint8) for size in (63, 64, 65, 1000)},
    "rows": ((6, 10), torch.bfloat16, 0),
    "columns": ((5, 14), torch.bfloat16, 1),
    "cube": ((3, 4, 9), torch.float16, 1),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int64, torch.bool, torch.float8_e4m3fn]
CASTABLE = DTYPES[:3]


def strided(tensor, rng):
    """The same values, laid out in another order and with gaps."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    steps = [rng.choice([1, 1, 2]) for _ in order]
    room = tensor.new_zeros([tensor.shape[axis] * step + 1 for axis, step in zip(order, steps, strict=True)])
    view = room[tuple(slice(1, None, step) for step in steps)]
    return view.permute([order.index(axis) for axis in range(tensor.ndim)]).copy_(tensor)


class TransferTests:
    device = "cpu"
    resident = False
    transport = "shm"
    seeds = 12

    def engine(self, specs, ranks):
        return Toy(specs, ranks, self.device)

    @contextlib.contextmanager
    def serving(self, specs, ranks):
        with (
            self.engine(specs, ranks) as toy,
            omnictl.connect(toy.address, resident=self.resident, timeout=60) as fleet,
        ):
            yield toy.address, fleet

    def test_mixed_types_and_odd_sizes_arrive_exactly_at_every_bucket_size(self):
        with self.serving(MIXED, 2) as (address, fleet):
            for seed, budget in enumerate([None, None, 128, 32, 1000, 128]):
                for kind in (dict, lambda tensors: iter(tensors.items())):
                    tensors = random_like(MIXED, 2 * seed + (kind is dict), self.device)
                    report = fleet.update_weights(kind(tensors), max_staging_bytes=budget)
                    assert report.transport == self.transport
                    assert_holds(address, MIXED, tensors)
                    assert fleet.verify(tensors).ok
            assert report.reloaded_bytes == 0

    def test_views_arrive_as_their_logical_values(self):
        specs = {"transposed": ((4, 6), torch.float32), "column": ((6,), torch.float32), "row": ((3, 4), torch.float32)}
        with self.serving(specs, 1) as (address, fleet):
            for budget in (None, None, 64):
                matrix = torch.randn(6, 4, device=self.device)
                tensors = {"transposed": matrix.T, "column": matrix[:, 2], "row": matrix[1].expand(3, 4)}
                fleet.update_weights(tensors, max_staging_bytes=budget)
                assert_holds(address, specs, tensors)

    def test_tensors_that_look_like_the_last_ones_but_are_not(self):
        specs = {"a": ((8, 8), torch.float32), "b": ((8, 8), torch.float32)}
        with self.serving(specs, 1) as (address, fleet):
            a, b = random_like(specs, 0, self.device).values()
            for second in (b, b, b.T, a, b.bfloat16(), torch.nn.Parameter(b), b[:1].expand(8, 8)):
                fleet.update_weights(tensors := {"a": a, "b": second})
                assert_holds(address, specs, tensors)
            with pytest.raises(omnictl.Error, match=r"b is \[4, 8\]"):
                fleet.update_weights({"a": a, "b": b[:4]})

    def test_an_iterator_may_reuse_its_buffer(self):
        specs = {f"w{index}": ((40,), torch.float32) for index in range(1, 5)}

        def source(scale):
            buffer = torch.empty(40, device=self.device)
            for index, name in enumerate(specs, 1):
                yield name, buffer.fill_(index * scale)
            buffer.fill_(-1)

        with self.serving(specs, 1) as (address, fleet):
            for scale, budget in enumerate((None, 320, 64), 1):
                fleet.update_weights(source(scale), max_staging_bytes=budget)
                assert_holds(address, specs, {name: tensor.clone() for name, tensor in source(scale)})

    @pytest.mark.parametrize("budget", [None, 256])
    def test_a_stream_may_depart_from_the_last_one_anywhere(self, budget):
        specs = {f"w{index}": ((4, 10), torch.float32, index % 2) for index in range(8)}
        names = list(specs)
        late_swap, early_swap = [*names[:6], names[7], names[6]], [names[0], names[2], names[1], *names[3:]]
        with self.serving(specs, 2) as (address, fleet):
            for seed, order in enumerate([names, names, late_swap, late_swap, early_swap, names, names, names]):
                tensors = random_like(specs, seed, self.device)
                tensors["w7"] = tensors["w7"].bfloat16() if seed == 6 else tensors["w7"]
                fleet.update_weights(((name, tensors[name]) for name in order), max_staging_bytes=budget)
                assert_holds(address, specs, tensors)
            pairs = list(tensors.items())
            wrong = {"MISSING_TENSOR": pairs[:-1], "UNKNOWN_TENSOR": [*pairs, ("w8", tensors["w0"])]}
            for reason, source in wrong.items():
                with refusal(reason, "w7" if len(source) < 8 else "w8"):
                    fleet.update_weights(iter(source), max_staging_bytes=budget)
                assert fleet.status().replicas[0].ready == (budget is None)
                for _ in range(2):
                    fleet.update_weights(iter(pairs), max_staging_bytes=budget)
                assert_holds(address, specs, tensors)

    def test_a_long_stream_that_is_refused_at_its_beginning_leaves_the_replica_ready(self):
        specs = {f"w{index}": ((40,), torch.float32) for index in range(8)}
        old, new = (random_like(specs, seed, self.device) for seed in (0, 1))
        first, rest = new["w0"], list(new.items())[1:]
        beginnings = [("UNKNOWN_TENSOR", "x", first), ("SHAPE_MISMATCH", "w0", first[:9])]
        beginnings += [("NOT_FINITE", "w0", first * value) for value in (torch.nan, torch.inf)]
        with self.serving(specs, 2) as (address, fleet):
            for reason, *pair in beginnings:
                for _ in range(2):
                    fleet.update_weights(iter(old.items()), max_staging_bytes=400)
                with refusal(reason, pair[0]):
                    fleet.update_weights(iter([tuple(pair), *rest]), max_staging_bytes=400)
                assert fleet.status().replicas[0].ready
                assert_holds(address, specs, old)

    @pytest.mark.parametrize("budget", [None, 256])
    def test_a_source_that_changes_during_the_call_is_never_served_as_a_mix(self, budget, monkeypatch):
        """The change comes after each run of a copier in turn, and past torch's version counters."""
        specs = {f"w{index}": ((40,), torch.float32) for index in range(4)}
        run, caller = Copier.run, threading.get_ident()
        with self.serving(specs, 1) as (address, fleet):
            for runs_before in range(1, 5):
                tensors, left = random_like(specs, runs_before, self.device), [0]
                before = {name: tensor.clone() for name, tensor in tensors.items()}
                fleet.update_weights(tensors, max_staging_bytes=budget)

                def changing(*arguments, tensors=tensors, left=left):
                    run(*arguments)
                    left[0] -= threading.get_ident() == caller
                    if not left[0] and threading.get_ident() == caller:
                        for tensor in tensors.values():
                            tensor.data.add_(1)

                with monkeypatch.context() as patch:
                    left[0] = runs_before
                    patch.setattr(Copier, "run", changing)
                    try:
                        fleet.update_weights(tensors, max_staging_bytes=budget)
                    except omnictl.Error as error:
                        assert error.reason in ("SOURCE_CHANGED", "DIGEST_MISMATCH")
                if fleet.status().replicas[0].ready:
                    assert fleet.verify(before).ok or fleet.verify(tensors).ok
            fleet.update_weights(tensors)
            assert_holds(address, specs, tensors)

    def test_a_source_that_changes_after_prepare_is_never_half_applied(self):
        with self.serving(MIXED, 1) as (address, fleet):
            old, new = (random_like(MIXED, seed, self.device) for seed in (0, 1))
            fleet.update_weights(old)
            with fleet.prepare(new, max_staging_bytes=256) as update, pytest.raises(omnictl.Error) as caught:
                new["cube"][0, 0, 0] += 1
                update.commit()
            assert caught.value.reason == "SOURCE_CHANGED" and "cube" in str(caught.value)
            assert fleet.status().replicas[0].ready
            assert_holds(address, MIXED, old)

    def test_any_shapes_types_strides_and_buckets(self):
        for seed in range(self.seeds):
            rng, specs = random.Random(seed), {}
            for index in range(rng.randint(1, 8)):
                shape = tuple(rng.choice([1, 2, 3, 7, 16]) for _ in range(rng.randint(0, 3)))
                specs[f"w{index}"] = (shape, rng.choice(DTYPES), *rng.choices(range(len(shape) or 1), k=bool(shape)))
            with self.serving(specs, rng.randint(1, 3)) as (address, fleet):
                for turn in range(4):
                    sent = {
                        n: (spec[0], rng.choice(CASTABLE) if spec[1] in CASTABLE else spec[1])
                        for n, spec in specs.items()
                    }
                    tensors = {n: strided(tensor, rng) for n, tensor in random_like(sent, turn, self.device).items()}
                    source = rng.choice([tensors, iter(tensors.items())])
                    fleet.update_weights(source, max_staging_bytes=rng.choice([None, 300, 1500, 9000]))
                    assert_holds(address, specs, tensors)
                    assert fleet.verify(tensors).ok, seed
