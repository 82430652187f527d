"""Each held-out user's share of a final accuracy, from which a report computes its intervals."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from fedpriv.runs.store.documents import read_document, write_document

COUNTS_FILE = "held_out_counts.json"


@dataclass(frozen=True, kw_only=True)
class HeldOutCounts:
    """The content of held_out_counts.json: two numbers for each scored user, and no id."""

    FORMAT: ClassVar[str] = "fedpriv-held-out-counts"
    test_set: str  # a digest, which two runs share if they scored the same users in the same order
    right: list[int]  # the predictions that were right
    total: list[int]  # all of them

    def __post_init__(self) -> None:
        pairs = zip(self.right, self.total, strict=True)
        if not self.total or not all(
            0 <= right <= total < 2**53 and total for right, total in pairs
        ):
            raise ValueError("Each user needs a positive total, and no more right than that.")

    @classmethod
    def of(cls, counts: Iterable[tuple[int, int]], keys: Iterable[int]) -> Self | None:
        """Gather (right, total) of the users with these hashed ids, or None if none was scored."""
        scored = [(right, total) for right, total in counts if total]
        if not scored:
            return None
        right, total = map(list, zip(*scored, strict=True))
        digest = hashlib.sha256(json.dumps([list(keys), total]).encode()).hexdigest()
        return cls(test_set=digest[:16], right=right, total=total)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the counts in the folder of a run or a word-pair table, if it has them."""
        path = folder / COUNTS_FILE
        if not path.exists():
            return None
        return read_document(path, cls, "Restore it from a copy, or delete it.")

    def write(self, folder: Path) -> None:
        """Store the counts in the folder of a run or a word-pair table."""
        write_document(folder / COUNTS_FILE, self)
