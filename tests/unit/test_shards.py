"""However a trainer cuts its tensors, each element is sent once, or the cut is refused."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import omnictl
from omnictl.errors import Error
from omnictl.owner.division import divide
from omnictl.owner.pieces import Pieces
from tests.conformance import refusal
from tests.helpers.toy import Toy, assert_holds, random_like

SPECS = {"w": ((4, 6), torch.float32, 1), "scalar": ((), torch.float32), "empty": ((0, 3), torch.float32)}


@st.composite
def shards_of(draw, whole):
    if draw(st.booleans()):
        start, end = sorted(draw(st.integers(0, whole.numel())) for _ in range(2))
        return omnictl.Shard.flat(whole.view(-1)[start:end], whole.shape, start)
    bounds = [sorted(draw(st.sampled_from([0, 0, size // 2, size, size])) for _ in range(2)) for size in whole.shape]
    return omnictl.Shard(whole[tuple(slice(*pair) for pair in bounds)], whole.shape, [pair[0] for pair in bounds])


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.data(), st.lists(st.integers(1, 4), max_size=3))
def test_each_element_has_one_sender_and_every_copy_of_it_is_compared(data, shape):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    sources = data.draw(st.lists(st.lists(shards_of(whole), min_size=1, max_size=3), min_size=1, max_size=5))
    ranks = [Pieces({"w": shards}) for shards in sources]
    held = torch.cat([shard.tensor.reshape(-1) for shards in sources for shard in shards])
    copies = held.bincount(minlength=whole.numel())
    if not copies.all():
        with pytest.raises(Error, match="hole"):
            divide([pieces.described for pieces in ranks], None)
        return
    sent, compared = torch.zeros_like(whole), torch.zeros_like(whole)
    for pieces, workload in zip(ranks, divide([pieces.described for pieces in ranks], None).workloads, strict=True):
        for counts, parts in (sent, workload.sends), (compared, workload.overlaps):
            for part in parts:
                assert torch.equal(pieces.view(part), whole[part.box.slices()])
                counts[part.box.slices()] += 1
    assert (sent == 1).all()
    assert (compared.view(-1) >= copies)[copies > 1].all()


def test_one_process_may_hold_all_the_shards_and_no_fewer():
    old, new = random_like(SPECS, 0), random_like(SPECS, 1)
    left, right = omnictl.Shard(new["w"][:, :4], (4, 6)), omnictl.Shard(new["w"][:, 3:], (4, 6), (0, 3))
    with Toy(SPECS, 2) as toy, omnictl.connect(toy.address) as fleet:
        fleet.update_weights(old)
        with refusal("MISSING_TENSOR", "hole", "process_group"):
            fleet.update_weights(new | {"w": left})
        with refusal("INVALID_ARGUMENT", "overlap with other values"):
            fleet.update_weights(new | {"w": [left, omnictl.Shard(old["w"][:, 3:], (4, 6), (0, 3))]})
        with refusal("INVALID_ARGUMENT", "not a generator"):
            fleet.update_weights(iter([("w", left), ("w", right)]), partial=True)
        assert_holds(toy.address, SPECS, old)
        fleet.update_weights(new | {"w": [left, right], "scalar": omnictl.Shard.flat(new["scalar"].view(1), ())})
        assert_holds(toy.address, SPECS, new)


@pytest.mark.parametrize(
    "make",
    [
        lambda: omnictl.Shard(torch.ones(2, 2), (2, 3), (0, 2)),
        lambda: omnictl.Shard(torch.ones(2, 2), (4,)),
        lambda: omnictl.Shard(torch.ones(2), (4,), (-1,)),
        lambda: omnictl.Shard(torch.ones(2), 4),
        lambda: omnictl.Shard([1.0], (4,)),
        lambda: omnictl.Shard.flat(torch.ones(2, 2), (4,)),
        lambda: omnictl.Shard.flat(torch.ones(2), (4,), 0.5),
    ],
)
def test_a_shard_that_cannot_be_is_refused_as_it_is_made(make):
    with refusal("INVALID_ARGUMENT", "shard"):
        make()
