"""A simulated population, whose users are hosted by the server's own worker nodes."""

import heapq
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.federation.messages import to_record
from fedpriv.federation.populations.attempt import Attempt
from fedpriv.federation.populations.availability import Availability
from fedpriv.federation.populations.population import OpenRound
from fedpriv.federation.shards import Shard
from fedpriv.privacy.clipping import ClippedSum
from fedpriv.training.layout import Arrays
from fedpriv.training.recipe import Recipe

_LONGEST_WAIT = 120.0  # seconds, for the first node
_ALWAYS = Availability()
_NO_ATTEMPT = Attempt(shards=[], messages=[])


@dataclass(frozen=True)
class Probe:
    """Training that is known to succeed. A node that fails at it is itself at fault."""

    user: int
    model: Arrays  # never the round's own, on which this user might fail after all
    recipe: Recipe


class HostedUsers:
    """Splits each cohort among the nodes, and adds up the clipped sums that they return.

    Any node can train any user. The nodes are trusted to clip, as the server itself is.
    """

    def __init__(
        self,
        users: int,
        cost: Callable[[int], float],
        recipe: Recipe,
        task: str = "",
        key: Callable[[int], int] = int,
        availability: Availability = _ALWAYS,
        probe: Probe | None = None,
    ) -> None:
        self._probe = probe
        self._key, self._availability = key, availability
        self._users, self._cost, self._recipe, self._task = users, cost, recipe, task
        self._nodes: list[int] = []
        self._first = _NO_ATTEMPT  # of the open round

    def count(self, grid: Grid) -> int:
        """Return the size of the population, once there is a node to host it."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while not (nodes := sorted(grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RuntimeError("No simulation node has connected.")
            time.sleep(0.1)
        self._nodes = nodes
        return self._users

    def user_keys(self) -> NDArray[np.uint64]:
        """Return every user's key."""
        return self._keys

    def online(self, grid: Grid, number: int) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        """Return the users who are awake in a round, and their keys."""
        self.count(grid)
        users = np.flatnonzero(self._availability.online(self._keys, number))
        return users, self._keys[users]

    @cached_property
    def _keys(self) -> NDArray[np.uint64]:
        return np.fromiter(map(self._key, range(self._users)), np.uint64, self._users)

    def instruct(self, opened: OpenRound) -> list[Message]:
        """Give each node about the same amount of work."""
        number, seed = int(str(opened.config["server-round"])), opened.round.local_seed
        users = opened.cohort.tolist()
        if self._availability != _ALWAYS:
            users = [u for u in users if self._availability.answers(self._key(u), number, seed)]
        self._first = self._attempt(opened, users)
        return self._first.messages

    def collect(self, opened: OpenRound, replies: Iterable[Message]) -> None:
        """Add the nodes' sums, and train again every user whose shard has not come back.

        Nothing has been released yet, so repeating a user is safe. Dropping a whole shard is not:
        one user who crashes a worker would erase the others. Such a user may also bring down the
        nodes beside theirs, or the sums below it. So a group of which nobody comes back is halved,
        and a user adds nothing only after failing twice with nobody else training anywhere.
        """
        attempt, self._first = self._first, _NO_ATTEMPT
        waiting: list[list[int]] = []  # disjoint groups of users who are not in the sum
        failed_alone: set[int] = set()
        while True:
            lost, _ = attempt.add_replies(opened.round.sum, replies, opened.grid)
            missing = [user for shard in lost for user in shard.users]
            if missing:
                self._check_nodes(opened)
                if len(lost) < len(attempt.shards):
                    waiting.append(missing)
                elif len(missing) > 1:
                    waiting += [missing[::2], missing[1::2]]
                elif missing[0] not in failed_alone:
                    failed_alone.update(missing)
                    waiting.append(missing)
            if not waiting:
                return
            attempt = self._attempt(opened, waiting.pop())
            replies = opened.grid.send_and_receive(attempt.messages)

    def _attempt(self, opened: OpenRound, users: list[int]) -> Attempt:
        shard = Shard(
            task=self._task,
            users=[],
            recipe=replace(self._recipe, clipping=opened.round.parameters.clipping),
            weight_cap=opened.weight_cap,
            local_seed=opened.round.local_seed,
        )
        shares = balance(users, self._cost, len(self._nodes))
        return Attempt.of(
            opened, dict(zip(self._nodes, shares, strict=False)), opened.arrays, shard
        )

    def _check_nodes(self, opened: OpenRound) -> None:
        """Raise if nodes fail at the probe: they would fail on every user, one by one."""
        shard = Shard(task=self._task, users=[], recipe=self._recipe, weight_cap=None, local_seed=0)
        arrays, users = opened.arrays, []
        if self._probe is not None:
            shard = replace(shard, recipe=self._probe.recipe)
            arrays, users = to_record(self._probe.model), [self._probe.user]
        for _ in range(3):  # a node that died while idle is found, and replaced, by a first try
            self.count(opened.grid)
            probes = Attempt.of(opened, dict.fromkeys(self._nodes, users), arrays, shard)
            discarded = ClippedSum(shard.recipe.clipping, opened.layout.sizes)
            replies = opened.grid.send_and_receive(probes.messages)
            lost, reason = probes.add_replies(discarded, replies, opened.grid)
            if not lost:
                return
        raise RuntimeError(f"A simulation node cannot train: {reason}")


def balance(users: list[int], cost: Callable[[int], float], nodes: int) -> list[list[int]]:
    """Hand out the users, costliest first, each to the node that has the least so far.

    Nodes that get nobody are left out.
    """
    shares: list[list[int]] = [[] for _ in range(min(nodes, len(users)))]
    loads = [(0.0, node) for node in range(len(shares))]
    for work, user in sorted(((cost(user), user) for user in users), reverse=True):
        load, node = loads[0]
        shares[node].append(user)
        heapq.heapreplace(loads, (load + work, node))
    return [share for share in shares if share]
