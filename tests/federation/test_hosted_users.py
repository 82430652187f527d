"""Simulation nodes, which host many users each and may die."""

import numpy as np
import pytest

import fedpriv
from fedpriv.federation.grids import Node, OwnGrid, error_reply
from fedpriv.federation.hosted_users import HostedUsers
from fedpriv.federation.stepping import train_round
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.recipe import Recipe

USERS = 12
RECIPE = Recipe(
    client_lr=1,
    batch_size=None,
    local_epochs=1,
    single_step=False,
    clipping=Clipping(1.0),
    clip_every_batch=True,
)


class OwnCoordinate:
    """User i moves coordinate i, so that a sum shows who was counted and how often."""

    backend = "test"

    def __init__(self, amount=lambda user: 0.5):
        self.amount = amount

    def key(self, user):
        return user

    def examples(self, user):
        return 1 + user

    def update(self, start, user, recipe, rng):
        update = np.zeros(USERS)
        update[user] = self.amount(user)
        return update


class Mortal(OwnGrid):
    def __init__(self, trainer=None, dies=lambda users: False, copies=1):
        self.nodes = {node: Node(trainer or OwnCoordinate(), node) for node in (1, 2, 3)}
        self.dies, self.copies, self.shards = dies, copies, []

    def get_node_ids(self):
        return list(self.nodes)

    def _deliver(self, messages):
        for message in messages:
            users = message.content["shard"]["users"]
            self.shards.append(users)
            if self.dies(users):
                yield error_reply(message, "killed")
            else:
                yield from [self.nodes[message.metadata.dst_node_id].answer(message)] * self.copies


def contributions(grid, **settings):
    strategy = fedpriv.DPFedAvg(
        users=USERS,
        users_per_round=USERS,
        clip_norm=1.0,
        noise_multiplier=0,
        _population=HostedUsers(USERS, lambda user: 1 + user, RECIPE),
        **settings,
    )
    arrays, _ = train_round(strategy, grid, 1, {"w": np.zeros(USERS, np.float32)})
    assert len(strategy.ledger) == 1
    return (arrays["w"] * USERS).round(4).tolist()


def test_every_user_counts_once_and_the_work_is_shared_evenly():
    grid = Mortal(copies=2)
    assert contributions(grid) == [0.5] * USERS
    assert [sum(1 + user for user in shard) for shard in grid.shards] == [26, 26, 26]


def test_nodes_weight_users_by_their_data():
    assert contributions(Mortal(), weight_cap=4) == [0.125, 0.25, 0.375] + [0.5] * 9


def test_a_node_clips_and_validates_each_user_not_its_sum():
    trainer = OwnCoordinate(
        lambda user: {0: np.nan, 1: 1e9}.get(user) or 0.5 * (user - 2) / (user - 2)
    )
    assert contributions(Mortal(trainer)) == [0, 1, 0] + [0.5] * 9


def test_the_users_of_a_node_that_died_are_computed_again():
    deaths = iter([True])
    assert contributions(Mortal(dies=lambda users: next(deaths, False))) == [0.5] * USERS


@pytest.mark.parametrize("culprits", [{0}, {11}, {3, 4, 9}])
def test_users_who_keep_killing_nodes_erase_nobody_else(culprits):
    found = contributions(Mortal(dies=lambda users: culprits & set(users)))
    assert found == [0 if user in culprits else 0.5 for user in range(USERS)]


def test_nodes_that_fail_without_any_user_stop_the_run():
    with pytest.raises(RuntimeError, match="cannot train: killed"):
        contributions(Mortal(dies=lambda users: True))
