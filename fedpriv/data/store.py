"""Every user's words in one memory-mapped file, so that no process holds the corpus."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.vocabulary import UNKNOWN, unpack

# Part of the cache key, so a store in an older layout is prepared again rather than misread.
STORE_VERSION = 4


@dataclass(frozen=True)
class Tally:
    """What was read. These counts are exact, and so not private."""

    rows: int
    skipped: dict[str, int]  # rows, by reason
    detected: dict[str, int]  # files or tables, by the way in which they were read
    # Each warning's sources, by index, since their names may be users' ids.
    doubts: dict[str, list[int]]


def checksum(folder: Path) -> bytes:
    """Return a digest of all the files of a store."""
    digests = hashlib.sha256()
    for path in [*sorted(folder.glob("*.npy")), *sorted(folder.glob("*.json"))]:
        with path.open("rb") as file:
            digests.update(hashlib.file_digest(file, "sha256").digest())
    return digests.digest()


class MappedStore:
    """Prepared data in a folder of the cache. Of users' ids it keeps only the hashes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.keys: NDArray[np.uint64] = self._map("keys")
        # A hash of each source's content, to notice one that is given as both private and public.
        self.sources: NDArray[np.uint64] = self._map("sources")
        self.tally = Tally(**json.loads((folder / "tally.json").read_bytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder,)  # a worker maps the files itself

    def _map(self, name: str) -> NDArray[Any]:
        return np.asarray(np.load(self.folder / f"{name}.npy", mmap_mode="r", allow_pickle=False))


class TokenStore(MappedStore):
    """A prepared corpus. Users are ordered by the hash of their id."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._offsets: NDArray[np.int64] = self._map("offsets")
        self._words = self._map("words")

    def __len__(self) -> int:
        return len(self.keys)

    def words(self, user: int) -> NDArray[Any]:
        """Return a user's packed words, in the order in which they were read."""
        return self._words[self._offsets[user] : self._offsets[user + 1]]

    def count_unknown(self) -> int:
        """Return how many of all the words are outside the vocabulary."""
        chunks = np.array_split(self._words, len(self._words) // 2**24 + 1)  # to bound memory
        return sum(int((unpack(chunk)[0] == UNKNOWN).sum()) for chunk in chunks)

    def lengths(self) -> NDArray[np.int64]:
        """Return each user's number of words."""
        return np.diff(self._offsets)
