"""The users who need no protection."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.runs.store.public_ids import Keys, id_keys

if TYPE_CHECKING:
    from fedpriv.training.task import Task

Entries = NDArray[np.intp]


@dataclass(frozen=True, kw_only=True)
class PublicUsers(ABC):
    """Entries that each train as one user. One author may own several."""

    owners: NDArray[np.intp]  # of each entry
    keys: Keys  # what no private side may have too
    named: bool  # whether all of them can be told from private users by their ids
    self_scored: bool = False  # a selection's evaluation is on its own entries

    @property
    def caveats(self) -> set[str]:
        """What a model that has seen them must disclose."""
        return {"public"} if self.named else {"public", "unnamed-public"}

    @abstractmethod
    def select(self, entries: Entries) -> "Task":
        """Return the task on some entries."""

    def everyone(self) -> "Task":
        """Return the task on all entries."""
        return self.select(np.arange(len(self.owners)))

    def one_each(self) -> "Task":
        """Return the task on each owner's first entry, which is what a private user trains on."""
        return self.select(np.unique(self.owners, return_index=True)[1])

    def split(self, share: float) -> tuple[Entries, Entries]:
        """Return the entries to train on, and in a fixed shuffle those of a share of the owners."""
        rng, owners = np.random.default_rng(0), np.unique(self.owners)
        count = min(int(np.ceil(share * len(owners))), len(owners) - 1)
        held = np.isin(self.owners, rng.permutation(owners)[:count])
        return np.flatnonzero(~held), rng.permutation(np.flatnonzero(held))


@dataclass(frozen=True, kw_only=True)
class TaskUsers(PublicUsers):
    """Users in the form of a Task's data."""

    task: "Task"
    data: Sequence[Any] | Mapping[Any, Any]

    @classmethod
    def of(cls, task: "Task", data: Sequence[Any] | Mapping[Any, Any]) -> Self:
        """Return a task's public users, or for an analysis that is not private, its others."""
        named = isinstance(data, Mapping) and isinstance(task.data, Mapping)
        owners = np.arange(len(data))
        return cls(owners=owners, keys=id_keys(data), named=named, task=task, data=data)

    def select(self, entries: Entries) -> "Task":
        """Return the task on some of these users."""
        ids = list(self.data) if isinstance(self.data, Mapping) else range(len(self.data))
        return self.task.with_users(_Selection(self.data, [ids[entry] for entry in entries]))


@dataclass(frozen=True)
class _Selection(Sequence[Any]):
    """Some users of data that may load lazily."""

    users: Any
    ids: list[Any]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, user: Any) -> Any:
        return self.users[self.ids[user]]
