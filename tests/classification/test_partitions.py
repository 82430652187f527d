"""Made-up users."""

import numpy as np
import pytest

from fedpriv import InputError
from fedpriv.data.partitions import parse_partition

LABELS = np.repeat(np.arange(10), 1000)


def holdings(partition, users=200, labels=LABELS):
    """Return each user's number of examples of each class."""
    table = np.zeros((users, labels.max() + 1), int)
    np.add.at(table, (parse_partition(partition).owners(labels, users), labels), 1)
    return table


@pytest.mark.parametrize("partition", ["iid", "dirichlet:0.1", "dirichlet:0.001", "shards:2"])
def test_users_have_equal_sizes_and_are_the_same_every_time(partition):
    table = holdings(partition)
    assert set(table.sum(axis=1)) == {50}
    assert (holdings(partition) == table).all()


@pytest.mark.parametrize(
    ("partition", "chance"), [("iid", 0.1), ("dirichlet:1", 2 / 11), ("dirichlet:0.1", 0.55)]
)
def test_two_examples_of_a_user_share_a_class_as_often_as_theory_says(partition, chance):
    """That is (alpha + 1) / (10 alpha + 1). The last users get only what is left."""
    table = holdings(partition)[:150]
    assert (table * (table - 1)).sum(axis=1).mean() / (50 * 49) == pytest.approx(chance, rel=0.1)


def test_shards_give_every_user_exactly_so_many_classes_even_of_uneven_sizes():
    labels = np.repeat(np.arange(4), [700, 130, 61, 9])
    assert set(np.count_nonzero(holdings("shards:2", 30, labels), axis=1)) == {2}


def test_shards_pair_the_classes_at_random():
    assert len(np.unique(holdings("shards:2") > 0, axis=0)) > 35  # of 45 pairs


@pytest.mark.parametrize(
    ("partition", "users", "message"),
    [
        ("dirichlet", 5, "dirichlet:ALPHA"),
        ("dirichlet:nan", 5, "dirichlet:ALPHA"),
        ("shards:0", 5, "shards:CLASSES"),
        ("shards:11", 5, "so that each has 11"),
        ("shards:1", 9, "so that each has 1"),
        ("iid", 10_001, "only 10,000 examples"),
    ],
)
def test_impossible_partitions_are_refused(partition, users, message):
    with pytest.raises(InputError, match=message):
        holdings(partition, users)
