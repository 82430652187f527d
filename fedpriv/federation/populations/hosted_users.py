"""A simulated population, whose users are hosted by the server's own worker nodes."""

import heapq
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.federation.messages import instruction, to_record
from fedpriv.federation.populations.availability import Availability
from fedpriv.federation.populations.population import OpenRound
from fedpriv.federation.shards import Shard, read_sum
from fedpriv.training.layout import Arrays
from fedpriv.training.recipe import Recipe

_LONGEST_WAIT = 120.0  # seconds, for the first node
_ALWAYS = Availability()


@dataclass(frozen=True)
class _Attempt:
    users: list[int]
    failures: int = 0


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
        self._running: dict[int, _Attempt] = {}

    def count(self, grid: Grid) -> int:
        """Return the size of the population, once there is a node to host it."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while not (nodes := sorted(grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RuntimeError("No simulation node has connected.")
            time.sleep(0.1)
        self._nodes = nodes
        return self._users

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
        cohort = opened.cohort.tolist()
        present = [u for u in cohort if self._availability.answers(self._key(u), number, seed)]
        shares = _balance(present, self._cost, len(self._nodes))
        return self._dispatch(opened, [_Attempt(users) for users in shares if users])

    def collect(self, opened: OpenRound, replies: Iterable[Message]) -> None:
        """Add the nodes' sums, computing again whatever a failed node had.

        Nothing has been released yet, so repeating a user is safe. Dropping a whole shard is not:
        one user who crashes a worker would erase the others. A shard that fails twice is halved
        until the failure is one user's, and that user alone adds nothing.
        """
        waiting: list[_Attempt] = []
        while True:
            failed = self._merge(opened, replies)
            if failed:
                self._check_nodes(opened)
            for attempt in failed:
                users, half = attempt.users, len(attempt.users) // 2
                if attempt.failures == 0:
                    waiting.append(_Attempt(users, failures=1))
                elif half:
                    parts = (users[:half], users[half:])
                    waiting += [_Attempt(part, failures=int(len(part) > 1)) for part in parts]
            if not waiting:
                return
            now, waiting = waiting[: len(self._nodes)], waiting[len(self._nodes) :]
            replies = opened.grid.send_and_receive(self._dispatch(opened, now))

    def _check_nodes(self, opened: OpenRound) -> None:
        """Raise if nodes fail at the probe: they would fail on every user, one by one."""
        shard = Shard(task=self._task, users=[], recipe=self._recipe, weight_cap=None, local_seed=0)
        arrays, reasons = opened.arrays, []
        if self._probe is not None:
            shard = replace(shard, users=[self._probe.user], recipe=self._probe.recipe)
            arrays = to_record(self._probe.model)
        for _ in range(3):  # a node that died while idle is found, and replaced, by a first try
            self.count(opened.grid)
            probes = [_message(opened, node, arrays, shard) for node in self._nodes]
            replies = opened.grid.send_and_receive(probes)  # whose sums are discarded
            reasons = [reply.error.reason for reply in replies if reply.has_error()]
            if not reasons:
                return
        raise RuntimeError(f"A simulation node cannot train: {reasons[0]}")

    def _dispatch(self, opened: OpenRound, attempts: list[_Attempt]) -> list[Message]:
        self._running = dict(zip(self._nodes, attempts, strict=False))
        messages = []
        for node, attempt in self._running.items():
            shard = Shard(
                task=self._task,
                users=attempt.users,
                recipe=replace(self._recipe, clipping=opened.round.parameters.clipping),
                weight_cap=opened.weight_cap,
                local_seed=opened.round.local_seed,
            )
            messages.append(_message(opened, node, opened.arrays, shard))
        return messages

    def _merge(self, opened: OpenRound, replies: Iterable[Message]) -> list[_Attempt]:
        """Add the sums that arrive, and return the attempts that brought none."""
        for reply in replies:
            if reply.has_content() and reply.metadata.src_node_id in self._running:
                del self._running[reply.metadata.src_node_id]
                opened.round.sum.merge(read_sum(reply.content, opened.layout.sizes))
        return list(self._running.values())


def _message(opened: OpenRound, node: int, arrays: ArrayRecord, shard: Shard) -> Message:
    content = RecordDict({"arrays": arrays, "shard": shard.to_record()})
    return instruction(content, node, str(opened.config["server-round"]))


def _balance(users: list[int], cost: Callable[[int], float], nodes: int) -> list[list[int]]:
    """Hand out the users, costliest first, each to the node that has the least so far."""
    shares: list[list[int]] = [[] for _ in range(nodes)]
    loads = [(0.0, node) for node in range(nodes)]
    for work, user in sorted(((cost(user), user) for user in users), reverse=True):
        load, node = loads[0]
        shares[node].append(user)
        heapq.heapreplace(loads, (load + work, node))
    return shares
