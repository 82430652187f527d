"""The sensitivity of the sum that is made on the device."""

import math

import numpy as np
import pytest
import torch

from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.training import device_sum

SIZES, BOUND = [5, 1, 10], 2.0
OTHERS = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
ONES = torch.ones(16)
NOT_FINITE = [ONES * math.nan, ONES * math.inf, torch.tensor([1.0] * 15 + [-math.inf])]
FINITE = [-OTHERS.sum(0), ONES * 3e38, ONES * 0, ONES * 1e-44, ONES * 0.49999, ONES * 0.5]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(device_sum, "_CPU_BLOCK", 15)


def summed(rows, mode="flat", weights=None, sizes=SIZES):
    total, weights = ClippedSum(Clipping(BOUND, mode), sizes), weights or [1.0] * len(rows)
    stack = (list(range(len(rows))), torch.stack(list(rows)))
    device_sum.add_stacks(total, [stack], dict(enumerate(weights)))
    return total


def counts(total):
    return total.weight, total.votes, total.nonprivate_users, total.nonprivate_clipped_users


@pytest.mark.parametrize("mode", ["flat", "per-layer", "adaptive"])
@pytest.mark.parametrize("update", FINITE)
@pytest.mark.parametrize(("weight", "allowed"), [(1.0, 1.0), (0.25, 0.25), (1e9, 1.0)])
def test_one_user_moves_the_sum_by_at_most_their_share_of_the_bound(mode, update, weight, allowed):
    without = summed(OTHERS, mode)
    added = summed([*OTHERS[:2], update, *OTHERS[2:]], mode, [1, 1, weight, 1, 1])
    assert np.linalg.norm(added.total - without.total) <= allowed * BOUND
    assert added.weight - without.weight == allowed
    assert abs(added.votes - without.votes) == 0.5


def test_an_enormous_update_comes_close_to_the_bound():
    assert summed([ONES * 3e38]).total == pytest.approx([0.5 * (1 - 1e-6)] * 16, rel=1e-12)


@pytest.mark.parametrize("mode", ["flat", "per-layer", "none"])
@pytest.mark.parametrize("update", NOT_FINITE)
def test_an_update_that_is_not_finite_adds_nothing_and_spoils_nobody(mode, update):
    without, added = summed(OTHERS, mode), summed([*OTHERS[:2], update, *OTHERS[2:]], mode)
    assert added.total == pytest.approx(without.total, abs=1e-14)
    assert counts(added) == counts(without)


def test_an_update_whose_norm_overflows_adds_nothing():
    assert not summed([ONES.double() * 1e308]).total.any()


def test_updates_of_another_length_add_nothing():
    assert counts(summed([torch.ones(17)])) == (0, 0, 0, 0)


def test_rounding_never_carries_a_long_update_past_the_bound(monkeypatch):
    monkeypatch.setattr(device_sum, "_CPU_BLOCK", 1 << 25)
    update = torch.full((2_000_000,), 1e-4)
    update[0] = 2.0  # beside which float32 would lose the squares of all the rest
    norm = np.linalg.norm(summed([update], sizes=[len(update)]).total)
    assert norm == pytest.approx(BOUND * (1 - 1e-6), rel=1e-9)


@pytest.mark.parametrize("mode", ["flat", "per-layer", "adaptive", "none"])
def test_several_stacks_add_up_to_the_hosts_sum(mode):
    rows = torch.stack([*OTHERS, *OTHERS / 10, *NOT_FINITE])
    weights = dict(enumerate(np.linspace(-0.2, 1.2, len(rows))))
    found, expected = (ClippedSum(Clipping(BOUND, mode), SIZES) for _ in range(2))
    for user, weight in weights.items():
        expected.add(rows[user].numpy(), weight)
    chunks = [[10, 3, 5], [0], [9, 8], [1, 2, 4, 6, 7]]
    device_sum.add_stacks(found, [(users, rows[users]) for users in chunks], weights)
    assert found.total == pytest.approx(expected.total, abs=1e-14)
    assert counts(found) == pytest.approx(counts(expected))
