"""Which of a chunk's users step together, and their batches on the device.

Users can share a step if their next batches have the same shapes. They need not be equally far
along: a short last batch waits for others of its size. A chunk's data move to the device once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import _pytree as pytree

from fedpriv.training.local import Batches
from fedpriv.training.resident import used_rows

Rows = NDArray[np.intp]
_ONLY_ROW = np.array(0, np.intp)


class Table:
    """Tensors whose first dimension is indexed to make a batch."""

    def __init__(self, leaves: list[torch.Tensor], structure: pytree.TreeSpec) -> None:
        self.leaves, self.structure = leaves, structure
        # Tables of the same form can be joined.
        self.form = (str(structure), *((leaf.shape[1:], leaf.dtype) for leaf in leaves))


@dataclass(frozen=True)
class Plan:
    """One user's steps, on the host."""

    tables: list[Table]
    steps: list[tuple[int, Rows]]  # which table each batch comes from, and which rows
    seeds: NDArray[np.int64]  # of each step's dropout

    @property
    def nbytes(self) -> int:
        """The size of the data."""
        return sum(leaf.nbytes for table in self.tables for leaf in table.leaves)


class Step(NamedTuple):
    """A step of several users. Every tensor has these users as its first dimension."""

    users: slice | torch.Tensor  # their places in the chunk
    is_first: bool  # for all of them
    seeds: torch.Tensor
    batch: Any


def plan_rows(batches: Batches, seeds: NDArray[np.int64]) -> Plan:
    """Return the plan for batches that are rows of arrays: one table, for all steps and epochs."""
    examples, indices = used_rows(batches)
    return Plan([Table(*pytree.tree_flatten(examples))], [(0, rows) for rows in indices], seeds)


def plan_batches(batches: Sequence[Any], seeds: NDArray[np.int64]) -> Plan:
    """Return the plan for any other batches of tensors: a table of one row for each."""
    flattened = map(pytree.tree_flatten, batches)
    tables = [Table([leaf[None] for leaf in leaves], structure) for leaves, structure in flattened]
    return Plan(tables, [(step, _ONLY_ROW) for step in range(len(tables))], seeds)


def shared_steps(plans: list[Plan], device: str) -> Iterator[Step]:
    """Yield every step of every plan, each user's in order."""
    pools, places = _join_tables(plans, device)
    groups = []
    numbers: list[Any] = []  # every step's indices and seeds, which move together
    for members in _group_steps(plans, places):
        users, rows, seeds, offsets = [], [], [], []
        for user, step in members:
            table, picked = plans[user].steps[step]
            pool, offset = places[user][table]
            users.append(user)
            rows.append(picked)
            seeds.append(plans[user].seeds[step])
            offsets.append(offset)
        index = (np.array(rows).T + offsets).T
        numbers += [users, seeds, index.ravel()]
        groups.append((users, not any(step for _, step in members), pools[pool], index.shape))
    joined = torch.from_numpy(np.concatenate(numbers, dtype=np.int64)).to(device)
    parts = iter(joined.split([len(part) for part in numbers]))
    for users, is_first, table_on_device, shape in groups:
        chosen, their_seeds, their_rows = next(parts), next(parts), next(parts).view(shape)
        leaves = [leaf[their_rows] for leaf in table_on_device.leaves]
        batch = pytree.tree_unflatten(leaves, table_on_device.structure)
        are_neighbours = users[-1] - users[0] == len(users) - 1  # then their weights need no copy
        span = slice(users[0], users[-1] + 1)
        yield Step(span if are_neighbours else chosen, is_first, their_seeds, batch)


def _join_tables(plans: list[Plan], device: str) -> tuple[list[Table], list[list[tuple[int, int]]]]:
    """Return a pool for each form of table, and the (pool, first row) of each user's tables."""
    numbers: dict[Hashable, int] = {}
    members: defaultdict[int, list[Table]] = defaultdict(list)
    lengths: defaultdict[int, int] = defaultdict(int)
    places: list[list[tuple[int, int]]] = [[] for _ in plans]
    for plan, own_places in zip(plans, places, strict=True):
        for table in plan.tables:
            pool = numbers.setdefault(table.form, len(numbers))
            own_places.append((pool, lengths[pool]))
            members[pool].append(table)
            lengths[pool] += len(table.leaves[0])
    pools = []
    for tables in members.values():
        columns = zip(*(table.leaves for table in tables), strict=True)
        pools.append(Table([torch.cat(c).to(device) for c in columns], tables[0].structure))
    return pools, places


def _group_steps(
    plans: list[Plan], places: list[list[tuple[int, int]]]
) -> Iterator[list[tuple[int, int]]]:
    """Yield lists of (user, step). Whoever has most steps left goes next, with all who can join."""
    kinds: dict[Hashable, int] = {}  # of batch, by pool and shape
    lengths = np.array([len(plan.steps) for plan in plans])
    kind_of = np.full((len(plans), lengths.max() + 1), -1)
    for user, plan in enumerate(plans):
        keys = ((places[user][table][0], rows.shape) for table, rows in plan.steps)
        kind_of[user, : lengths[user]] = [kinds.setdefault(key, len(kinds)) for key in keys]
    everyone, done = np.arange(len(plans)), np.zeros(len(plans), np.intp)
    while (left := lengths - done).any():
        next_kinds = kind_of[everyone, done]
        users = np.flatnonzero(next_kinds == next_kinds[left.argmax()])
        yield list(zip(users.tolist(), done[users].tolist(), strict=True))
        done[users] += 1
