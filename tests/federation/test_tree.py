"""Sums that travel up a tree of nodes, on a mock cluster where anything may die at any moment."""

import copy
import itertools
from collections import Counter

import numpy as np
import pytest
from flwr.app import Message, RecordDict

from fedpriv.federation import tree
from fedpriv.federation.messages import instruction
from fedpriv.federation.partial_sums import add_sums, write_sum
from fedpriv.federation.workers.grids import Node, OwnGrid, error_reply
from fedpriv.federation.workers.placement import Placement
from fedpriv.privacy.clipping import ClippedSum, Clipping
from tests.federation.test_hosted_users import USERS, OwnCoordinate, contributions

EVERYONE_ONCE = [0.5] * USERS


class MockCluster(OwnGrid):
    """Calls `before(cluster, node, users)` as each message and each reply is about to travel.

    With two children a node, the tree is 1 → (4, 7, 3 → 6) and 2 → 5, on machines a, b and c.
    """

    def __init__(self, before=lambda cluster, node, users: None, machines="abcabca"):
        self.before, self.nodes, self.where, self.dead = before, {}, {}, set()
        self.numbers, self.trained, self.received = itertools.count(1), Counter(), []
        for machine in machines:
            self.start(machine)

    def start(self, machine):
        node = next(self.numbers)
        trainer = OwnCoordinate(lambda user: self.trained.update([user]) or 0.5)
        self.nodes[node], self.where[node] = Node(trainer, node, self.relay), machine

    def kill(self, victim):
        self.dead |= {node for node, machine in self.where.items() if victim in (node, machine)}

    def get_node_ids(self):
        return list(self.nodes)

    def machines(self):
        return self.where

    def stop_failed(self, nodes):
        found = self.dead & set(nodes)
        for node in found:
            del self.nodes[node]
            self.start(self.where.pop(node))
        return ["killed"] * len(found)

    def relay(self, messages):
        for message in messages:
            node, users = message.metadata.dst_node_id, message.content["shard"]["users"]
            self.before(self, node, users)
            reply = None if node in self.dead else self.nodes[node].answer(message)
            self.before(self, node, users)  # by now it has taken up its children's sums
            yield error_reply(message, "killed") if node in self.dead else reply

    def _deliver(self, messages):
        self.received.append(len(messages))
        return self.relay(messages)


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(tree, "FAN_IN", 2)


def killing(victims):
    """Kill victims[n], a node or a machine, at the nth moment."""
    moments = itertools.count()
    return lambda cluster, node, users: cluster.kill(victims.get(next(moments)))


def test_without_failures_everyone_trains_once_and_the_server_gets_the_roots_sums(narrow):
    cluster = MockCluster()
    assert contributions(cluster) == EVERYONE_ONCE
    assert cluster.trained == Counter(range(USERS))
    assert cluster.received == [2]


@pytest.mark.parametrize("victim", [*range(1, 8), *"abc"])
def test_everyone_counts_once_whatever_dies_at_whatever_moment(narrow, victim):
    retried = 0
    for moment in range(14):
        cluster = MockCluster(killing({moment: victim}))
        assert contributions(cluster) == EVERYONE_ONCE, moment
        retried += len(cluster.received) > 1
    assert retried >= 2


def test_further_deaths_during_the_health_check_and_the_second_attempt_cost_nobody(narrow):
    for moment, victim in itertools.product(range(14, 42, 2), "ab"):
        cluster = MockCluster(killing({9: 1, moment: victim}))
        assert contributions(cluster, probe_user=0) == EVERYONE_ONCE, (moment, victim)


def test_only_the_shards_that_were_lost_are_trained_again(narrow):
    cluster = MockCluster(killing({8: 3}))  # once it has added node 6's sum to its own
    contributions(cluster)
    assert sorted(user for user, times in cluster.trained.items() if times == 2) == [0, 3, 6, 9]


@pytest.mark.parametrize("culprits", [{0}, {6}, {11}, {2, 3, 10}])
@pytest.mark.parametrize(
    "victims",
    [
        lambda cluster, node: [node],
        lambda cluster, node: [cluster.where[node]],
        lambda cluster, node: "abc",
    ],
    ids=["worker", "machine", "cluster"],
)
def test_a_user_who_brings_down_more_than_a_worker_erases_nobody_else(narrow, culprits, victims):
    def before(cluster, node, users):
        if culprits & set(users):
            for victim in victims(cluster, node):
                cluster.kill(victim)

    found = contributions(MockCluster(before))
    assert found == [0 if user in culprits else 0.5 for user in range(USERS)]


def test_a_user_whose_worker_dies_once_while_they_train_alone_still_counts():
    deaths = iter([True, True])  # among the others, and then alone

    def before(cluster, node, users):
        if 5 in users and node not in cluster.dead and next(deaths, False):
            cluster.kill(node)

    assert contributions(MockCluster(before, "a" * USERS)) == EVERYONE_ONCE


def test_repeated_calls_and_late_sums_count_nobody_twice(narrow):
    class Repeating(MockCluster):
        """Runs every call twice, and first hands each node all the sums that were ever made."""

        def relay(self, messages):
            yield from list(made)
            for reply in super().relay([*messages, *copy.deepcopy(messages)]):
                made.append(reply)
                yield reply

    made = []
    for victims in ({}, {20: 1}):  # the second round is also offered the first one's sums
        assert contributions(Repeating(killing(victims))) == EVERYONE_ONCE


def sum_of(*shard_ids):
    total = ClippedSum(Clipping(1.0), [4])
    for shard in shard_ids:
        total.add(np.eye(4)[shard] / 2, 1)
    return Message(write_sum(total, shard_ids), reply_to=instruction(RecordDict(), 1, "1"))


@pytest.mark.parametrize(
    ("sums", "added"),
    [
        ([(0, 1), (2,)], {0, 1, 2}),
        ([(0, 1), (1, 2)], {0, 1}),
        ([(1,), (0, 1, 2), (0,)], {0, 1}),
        ([(0, 0), (1,)], {1}),
        ([(2, 3)], set()),
    ],
)
def test_a_sum_that_overlaps_or_was_not_asked_for_is_refused_whole(sums, added):
    total = ClippedSum(Clipping(1.0), [4])
    assert add_sums(total, [sum_of(*ids) for ids in sums], awaited=[0, 1, 2]) == added
    assert total.total.tolist() == [0.5 * (shard in added) for shard in range(4)]
    assert (total.weight, total.votes) == (len(added), len(added) / 2)


@pytest.mark.parametrize(
    ("workers", "machines", "roots", "height"),
    [(2, 1, 2, 1), (64, 1, 4, 3), (128, 2, 2, 4), (10_000, 157, 4, 7), (10_000, 10_000, 4, 7)],
)
def test_the_tree_is_shallow_and_one_sum_leaves_each_machine(workers, machines, roots, height):
    where = {node: str(node % machines) for node in range(workers)}
    tops = tree.arrange([tree.Branch(node, node, [], []) for node in reversed(where)], where)
    branches = [branch for top in tops for branch in top.walk()]
    edges = [(branch.node, child.node) for branch in branches for child in branch.children]

    def height_of(branch):
        return 1 + max(map(height_of, branch.children), default=0)

    assert sorted(branch.node for branch in branches) == list(where)
    assert (len(tops), max(map(height_of, tops))) == (roots, height)
    assert max(len(branch.children) for branch in branches) <= 8
    assert all(parent < child for parent, child in edges)
    if machines > 1:
        assert sum(where[parent] != where[child] for parent, child in edges) == machines - roots


def test_workers_are_spread_in_proportion_and_only_missing_ones_start():
    placement = Placement(None, reserved=False)
    assert placement.changes({"a": 4, "b": 2, "head": 0}, {}) == ([], list("abaaba"))
    assert placement.changes({"a": 2, "c": 1}, {1: "a", 2: "b"}) == ([2], ["a", "c"])
    assert placement.share == 0


def test_a_gpu_never_gets_more_workers_than_fit_on_it():
    placement = Placement(4, reserved=True)
    assert placement.changes({"a": 1, "b": 1, "head": 0}, {}) == ([], list("abab"))
    assert placement.share == 0.5
    assert placement.changes({"a": 1, "head": 0}, {1: "a", 2: "b", 3: "a", 4: "b"}) == ([2, 4], [])
