"""Simulation nodes, which host many users each and may die."""

import errno

import numpy as np
import pytest
import torch

from fedpriv.federation.populations.hosted_users import HostedUsers, Probe
from fedpriv.federation.workers.grids import Node, OwnGrid, error_reply
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.recipe import Recipe
from tests.serving import serve_round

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


def contributions(grid, probe_user=None, **settings):
    probe = (
        None if probe_user is None else Probe(probe_user, {"w": np.ones(USERS, np.float32)}, RECIPE)
    )
    population = HostedUsers(USERS, lambda user: 1 + user, RECIPE, probe=probe)
    start = {"w": np.zeros(USERS, np.float32)}
    served = serve_round(population, grid, start, users=USERS, **settings)
    assert len(served.ledger) == 1
    return (served.arrays["w"] * USERS).round(4).tolist()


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


def wrapped(cause):
    error = ValueError("the loss failed")
    error.__cause__ = cause
    return error


WORKER_ERRORS = [
    RuntimeError("CUDA error: device-side assert triggered"),
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
    torch.OutOfMemoryError(),
    MemoryError(),
    OSError(errno.EMFILE, "Too many open files"),
    wrapped(MemoryError()),
]


class Breakable(OwnCoordinate):
    """Once it has met user 7, it fails on everyone."""

    def __init__(self, error):
        super().__init__()
        self.error, self.broken = error, False

    def update(self, start, user, recipe, rng):
        self.broken |= user == 7
        if self.broken:
            raise self.error
        return super().update(start, user, recipe, rng)


class Replacing(Mortal):
    """Starts a new node in the place of one that fails, as the Ray grid does."""

    def __init__(self, new_trainer):
        super().__init__()
        self.new_trainer = new_trainer
        self.nodes = {node: Node(new_trainer(), node) for node in self.nodes}

    def _deliver(self, messages):
        for reply in super()._deliver(messages):
            if reply.has_error():
                node = reply.metadata.src_node_id
                self.nodes[node] = Node(self.new_trainer(), node)
            yield reply


@pytest.mark.parametrize("error", WORKER_ERRORS, ids=repr)
def test_a_user_who_breaks_a_worker_erases_nobody_else(error):
    found = contributions(Replacing(lambda: Breakable(error)), probe_user=0)
    assert found == [0 if user == 7 else 0.5 for user in range(USERS)]


@pytest.mark.parametrize("error", WORKER_ERRORS, ids=repr)
def test_a_broken_worker_that_nothing_replaces_stops_the_run(error):
    with pytest.raises(RuntimeError, match="cannot train"):
        contributions(Mortal(Breakable(error)), probe_user=0)


def test_the_probes_own_user_cannot_stop_the_run_by_failing_on_a_later_model():
    class FailsLater(OwnCoordinate):
        def update(self, start, user, recipe, rng):
            if user == 0 and not start.all():
                raise MemoryError
            return super().update(start, user, recipe, rng)

    assert contributions(Mortal(FailsLater()), probe_user=0) == [0] + [0.5] * 11


@pytest.mark.parametrize("method", ["update", "examples"])
def test_a_passing_lack_of_memory_costs_no_user(method):
    trainer, errors = OwnCoordinate(), [MemoryError()]
    real = getattr(trainer, method)

    def fragile(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    setattr(trainer, method, fragile)
    assert contributions(Mortal(trainer), probe_user=0) == [0.5] * USERS


def test_a_users_own_error_costs_no_second_attempt():
    grid = Mortal(OwnCoordinate(lambda user: 0.5 * user / user))
    assert contributions(grid, probe_user=1) == [0] + [0.5] * 11
    assert len(grid.shards) == 3
