import math

import numpy as np
import pytest

from fedpriv.errors import InputError
from fedpriv.privacy.clipping import ClippedSum, Clipping, user_weight
from fedpriv.privacy.updates import SparseUpdate, dense


def summed(update, weight=1.0, clip_norm=1.0, mode="flat", sizes=None):
    total = ClippedSum(Clipping(clip_norm, mode), sizes or [len(update)])
    total.add(np.asarray(update), weight)
    return total


def test_flat_clipping_keeps_the_direction_and_leaves_short_updates_alone():
    assert summed([3.0, 4.0]).total == pytest.approx([0.6, 0.8], rel=2e-6)
    assert summed([0.3, 0.4]).total.tolist() == [0.3, 0.4]
    assert summed([0.0, 0.0]).total.tolist() == [0, 0]


def test_per_layer_clipping_gives_each_tensor_an_equal_share():
    total = summed([30.0, 40.0, 0.1], clip_norm=math.sqrt(2), mode="per-layer", sizes=[2, 1])
    assert total.total == pytest.approx([0.6, 0.8, 0.1], rel=2e-6)


def sparse(rows, values, table_shape=(3, 2)):
    return SparseUpdate(table_shape=table_shape, rows=np.array(rows), values=np.float32(values))


def summed_sparse(update, mode="flat"):
    total = ClippedSum(Clipping(1.0, mode), [6, 1])
    total.add(update, 1.0)
    return total


def test_a_sparse_update_lands_on_its_rows():
    total = summed_sparse(sparse([2, 0], [3, 0, 0, 4, 12])).total
    assert total == pytest.approx(np.array([0, 4, 0, 0, 3, 0, 12]) / 13, rel=2e-6)


def test_a_row_that_is_listed_again_and_again_cannot_pass_the_bound():
    update = sparse([1] * 100, [0.09, 0] * 100 + [0])  # of norm 0.9 as listed, and 9 in truth
    assert summed_sparse(update).total == pytest.approx([0, 0, 1, 0, 0, 0, 0], rel=2e-6)


@pytest.mark.parametrize("mode", ["flat", "per-layer", "none"])
@pytest.mark.parametrize("rows", [[0, 2], [2, 2, 1], [0, 1, 2]])
def test_a_sparse_update_adds_what_its_dense_form_adds(mode, rows):
    values = np.float32(np.random.default_rng(0).standard_normal(2 * len(rows) + 1))
    table = sum(np.outer(np.eye(3)[row], values[2 * i : 2 * i + 2]) for i, row in enumerate(rows))
    whole = np.append(table, values[-1])
    assert dense(sparse(rows, values)) == pytest.approx(whole)
    expected = summed_sparse(whole, mode).total
    assert summed_sparse(sparse(rows, values), mode).total == pytest.approx(expected)


def test_every_row_of_a_large_sparse_update_is_clipped_and_added():
    rows = np.arange(0, 2000, 2)
    update = sparse(rows, np.ones(1000 * 100 + 60_000), table_shape=(2000, 100))
    total = ClippedSum(Clipping(4.0), [200_000, 60_000])
    total.add(update, 1.0)  # of norm 400
    expected = np.append(np.repeat(np.arange(2000) % 2 == 0, 100), np.ones(60_000)) / 100
    assert np.allclose(total.total, expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    "update",
    [
        sparse([-1, 2], [1, 1, 1, 1, 1]),  # the same row under two names
        sparse([3], [1, 1, 1]),
        sparse([0.5], [1, 1, 1]),
        sparse([[0]], [1, 1, 1]),
        sparse([0], [1, 1]),
        sparse([0], [1], table_shape=(7, 1)),  # reaches into the second tensor
        sparse([0], [1, math.nan, 1]),
        sparse([0, 0], [math.inf, 0, -math.inf, 0, 1]),
    ],
)
def test_a_malformed_sparse_update_adds_nothing(update):
    total = summed_sparse(update)
    assert (total.total.any(), total.weight) == (False, 0)


def test_an_update_is_clipped_before_it_is_weighted():
    assert summed([10.0, 0.0], weight=0.1).total == pytest.approx([0.1, 0], rel=2e-6)


@pytest.mark.parametrize("mode", ["flat", "per-layer"])
def test_rounding_never_carries_a_large_float32_update_past_the_bound(mode):
    rng = np.random.default_rng(0)
    for _ in range(10):
        update = rng.standard_normal(1_350_000, dtype=np.float32)
        total = summed(update, clip_norm=15, mode=mode, sizes=[1_000_000, 350_000]).total
        assert total.dtype == np.float64
        assert 15 * (1 - 2e-6) < np.linalg.norm(total) < 15 * (1 - 5e-7)


def test_a_float32_update_whose_squares_overflow_is_still_clipped():
    assert summed(np.float32([3e38, 0])).total == pytest.approx([1, 0], rel=2e-6)


@pytest.mark.parametrize("mode", ["flat", "per-layer"])
@pytest.mark.parametrize(
    "update", [[1e6, math.nan], [1, -math.inf], [1e308, 1e308], [1.0], [[1.0, 1]]]
)
def test_a_malformed_update_adds_neither_change_nor_weight(update, mode):
    total = summed(np.array(update), mode=mode, sizes=[1, 1])
    assert (total.total.tolist(), total.weight) == ([0, 0], 0)


@pytest.mark.parametrize(
    ("reported", "used"), [(1e9, 1), (-5, 0), (math.nan, 0), (math.inf, 0), (0.25, 0.25)]
)
def test_weights_are_clamped(reported, used):
    total = summed([0.5], weight=reported)
    assert (total.weight, total.total[0]) == (used, 0.5 * used)


def test_a_users_weight_is_their_share_of_the_cap():
    assert [user_weight(n, 1600) for n in (0, 400, 1600, 10**9)] == [0, 0.25, 1, 1]
    assert user_weight(3, None) == 1


@pytest.mark.parametrize("clip_norm", [0, -1, math.inf, math.nan, "1", True])
def test_a_bad_bound_is_refused(clip_norm):
    with pytest.raises(InputError, match="clip_norm"):
        Clipping(clip_norm)


def test_an_unknown_mode_is_refused_and_none_leaves_any_update_whole():
    with pytest.raises(InputError, match="clipping"):
        Clipping(1.0, "some")
    assert summed([1e9], mode="none").total.tolist() == [1e9]


@pytest.mark.parametrize("weight", [1.0, 0.5])
def test_an_update_just_past_the_margin_is_clipped_too(weight):
    assert 1 - 2e-6 < summed([1 - 1e-7], weight).total[0] / weight < 1 - 9e-7
    assert summed([0.5], weight).total[0] == weight / 2


@pytest.mark.parametrize(
    ("vote", "counted"), [(0.5, 0.5), (-0.5, -0.5), (0, 0), (1, 0), (-1, 0), (math.nan, 0)]
)
def test_a_users_own_vote_counts_only_if_it_is_a_half(vote, counted):
    total = ClippedSum(Clipping(1.0), [1])
    total.add(np.zeros(1), 1.0, vote)
    assert total.votes == counted


def test_merged_sums_add_up_unless_they_were_clipped_differently():
    total = summed([0.5], 0.5)
    for other in (summed([3.0]), summed([4.0])):
        total.merge(other)
    assert (total.total[0], total.weight, total.votes) == (pytest.approx(2.25, 1e-5), 2.5, -0.5)
    assert (total.nonprivate_users, total.nonprivate_clipped_users) == (3, 2)
    with pytest.raises(RuntimeError, match="another bound"):
        total.merge(summed([3.0], clip_norm=2.0))
