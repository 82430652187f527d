"""Dealing labelled examples out to made-up users, for experiments on data without ids.

The generator has a fixed seed and a stream that NumPy never changes, so the same data always give
the same users.
"""

import heapq
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, shown

Indices = NDArray[np.intp]


def made_up_id(number: int) -> str:
    """Return the id of a partition's user, whose hash decides whether they are held out."""
    return f"partition {number}"


class Partition(ABC):
    """A way to make users."""

    def owners(self, labels: Indices, users: int) -> Indices:
        """Return the number of each example's user. Every user gets some."""
        if users > len(labels):
            raise InputError(
                f"`partitions` is {users:,}, but there are only {len(labels):,} examples; lower it."
            )
        rng = np.random.RandomState(0)
        shuffled = rng.permutation(len(labels))
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        owners = np.empty(len(labels), np.intp)
        owners[by_class] = self._deal(np.unique(labels, return_counts=True)[1], users, rng)
        return owners

    def fewest_users(self, classes: int) -> int:
        """Return how many users it takes to hold examples of so many classes."""
        return 1

    @abstractmethod
    def _deal(self, counts: Indices, users: int, rng: np.random.RandomState) -> Indices:
        """Return the owners of examples that are sorted by class, with `counts` in each class."""


class Iid(Partition):
    """Users of equal size, each a uniform sample."""

    def _deal(self, counts: Indices, users: int, rng: np.random.RandomState) -> Indices:
        return rng.permutation(int(counts.sum())) % users


@dataclass(frozen=True)
class Dirichlet(Partition):
    """Users of equal size, each with class shares drawn from a Dirichlet distribution, as in pfl.

    Once a class is used up, a user's other classes take its place.
    """

    alpha: float

    def _deal(self, counts: Indices, users: int, rng: np.random.RandomState) -> Indices:
        left, ends = counts.copy(), np.cumsum(counts)
        owners = np.empty(ends[-1], np.intp)
        for user in range(users):
            shares = np.nan_to_num(rng.dirichlet(np.full(len(counts), self.alpha))) + 1e-300
            wanted = (len(owners) + user) // users
            while wanted:
                chances = np.where(left > 0, shares, 0)
                taken = np.minimum(rng.multinomial(wanted, chances / chances.sum()), left)
                for label in np.flatnonzero(taken):
                    first = ends[label] - left[label]
                    owners[first : first + taken[label]] = user
                left, wanted = left - taken, wanted - int(taken.sum())
        return owners


@dataclass(frozen=True)
class Shards(Partition):
    """Each class is cut into shards of about one size, and a user gets so many different ones."""

    classes: int

    def fewest_users(self, classes: int) -> int:
        return math.ceil(classes / self.classes)

    def _deal(self, counts: Indices, users: int, rng: np.random.RandomState) -> Indices:
        left = self._shards_per_class(counts, users)
        holders: list[list[int]] = [[] for _ in counts]
        for user in range(users):
            # Classes are drawn in proportion to their shards. One that has a shard for each of the
            # remaining users must be taken now.
            priority = left / rng.exponential(size=len(counts))
            priority[left == users - user] = np.inf
            for label in np.argsort(-priority, kind="stable")[: self.classes]:
                holders[label].append(user)
                left[label] -= 1
        return np.concatenate([np.resize(own, n) for own, n in zip(holders, counts, strict=True)])

    def _shards_per_class(self, counts: Indices, users: int) -> Indices:
        wanted, most = users * self.classes, np.minimum(counts, users)
        if not len(counts) <= wanted <= most.sum():
            raise InputError(
                f"{users:,} users cannot share {counts.sum():,} examples of {len(counts)} classes "
                f"so that each has {self.classes}; change `partition` or `partitions`."
            )
        shards = np.ones(len(counts), np.intp)
        largest = [(-float(size), label) for label, size in enumerate(counts) if most[label] > 1]
        heapq.heapify(largest)
        for _ in range(wanted - len(counts)):
            label = heapq.heappop(largest)[1]
            shards[label] += 1
            if shards[label] < most[label]:
                heapq.heappush(largest, (-counts[label] / shards[label], label))
        return shards


def parse_partition(text: str) -> Partition:
    """Return the partition that the setting names."""
    name, _, number = (part.strip() for part in text.lower().partition(":"))
    try:
        if name == "iid" and not number:
            return Iid()
        if name == "dirichlet" and 1e-3 <= float(number) <= 1e9:
            return Dirichlet(float(number))
        if name == "shards" and 1 <= int(number) <= 10**6:
            return Shards(int(number))
    except ValueError:
        pass
    raise InputError(
        f"`partition` is {shown(text)}; give iid, dirichlet:ALPHA with an ALPHA of at least 0.001, "
        "or shards:CLASSES, such as dirichlet:0.1 or shards:2."
    )
