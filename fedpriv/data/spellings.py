"""Hashes by which one person is recognised in two sources that spell their id differently."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.holdout import user_key
from fedpriv.data.rows import NO_AUTHOR, without_decimals

_FILE = "spellings.npy"


@dataclass(frozen=True, eq=False)
class Spellings:
    """Some users' ids, in the forms that `RowFilter` compares within one source."""

    exact: NDArray[np.uint64]
    normal: NDArray[np.uint64]  # 7.0 as 7. Equal ones are one person.
    caseless: NDArray[np.uint64]  # W7 as w7, too. Equal ones may be one person.

    @staticmethod
    def save(folder: Path, users: Iterable[str]) -> None:
        """Add the hashes of these ids to a store."""
        forms = (
            (user, without_decimals(user), without_decimals(user).casefold()) for user in users
        )
        keys = np.array([list(map(user_key, three)) for three in forms], np.uint64)
        np.save(folder / _FILE, keys.reshape(-1, 3))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Return the ids that a store's sources had, before any partition."""
        return cls(*np.load(folder / _FILE, allow_pickle=False).T)

    @classmethod
    def of_keys(cls, keys: NDArray[np.uint64]) -> Self:
        """Return ids of which only the hashes are known, so that they are taken as normal."""
        return cls(keys, keys, keys)

    @property
    def are_complete(self) -> bool:
        """Whether every row had an id."""
        return bool(has_id(self.exact).all())

    def among(self, keys: NDArray[np.uint64]) -> Self:
        """Return those of the users who have these keys."""
        kept = np.isin(self.exact, keys)
        return type(self)(self.exact[kept], self.normal[kept], self.caseless[kept])

    def count_in(self, other: Self, *, ignore_case: bool = False) -> int:
        """Return how many of these users the other source has too."""
        own, others = (
            (self.caseless, other.caseless) if ignore_case else (self.normal, other.normal)
        )
        is_shared = np.isin(own, others) | np.isin(self.exact, other.exact)
        return int((is_shared & has_id(self.exact)).sum())


def has_id(keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Return a mask that leaves out the user who stands for all rows without an id."""
    mask: NDArray[np.bool_] = keys != np.uint64(user_key(NO_AUTHOR))
    return mask
