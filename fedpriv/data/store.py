"""Every user's words in one memory-mapped file, so that no process holds the corpus."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Part of the cache key, so a store in an older layout is prepared again rather than misread.
STORE_VERSION = 1


@dataclass(frozen=True)
class Tally:
    """What was read. These counts are exact, and so not private."""

    rows: int
    skipped: dict[str, int]  # rows, by reason


class TokenStore:
    """A prepared corpus. Users are ordered by the hash of their id; the ids are not kept."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.keys: NDArray[np.uint64] = self._map("keys")
        self._offsets: NDArray[np.int64] = self._map("offsets")
        self._words = self._map("words")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)  # a worker maps the files itself

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def tally(self) -> Tally:
        """What was read to make this store."""
        return Tally(**json.loads((self.folder / "tally.json").read_bytes()))

    def words(self, user: int) -> NDArray[Any]:
        """Return a user's packed words, in the order in which they were read."""
        return self._words[self._offsets[user] : self._offsets[user + 1]]

    def lengths(self) -> NDArray[np.int64]:
        """Return each user's number of words."""
        return np.diff(self._offsets)

    def _map(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r", allow_pickle=False))
