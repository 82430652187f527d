"""The word-pair tables of a comparison, as a report reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.caveats import common_neighbours, gives_privacy
from fedpriv.accounting.ledger import Ledger
from fedpriv.reports.findings.intervals import Sample
from fedpriv.runs.output.held_out_counts import HeldOutCounts
from fedpriv.runs.store.documents import read_document
from fedpriv.runs.store.folder import RunFolder

WORD_PAIR_TITLE = "Word-pair table"
SCORE = "top1"  # a table suggests one word, so it has no other
SCORES_FILE = "scores.json"


@dataclass(frozen=True, kw_only=True)
class WordPairScores:
    """The content of a finished table's scores.json."""

    FORMAT: ClassVar[str] = "fedpriv-word-pairs"
    target_epsilon: float | None  # None without noise
    delta: float
    accountant: str
    charges: int  # how many its ledger has; more than one after an interruption
    words: int
    top1: float


@dataclass(frozen=True, kw_only=True)
class StoredWordPairs:
    """One release of a table. Its guarantee is computed from its ledger, as a run's is."""

    path: Path
    scores: WordPairScores
    ledger: Ledger
    guarantee: Guarantee
    counts: HeldOutCounts | None  # None if an earlier release made it

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the folder of a finished table."""
        scores = read_document(path / SCORES_FILE, WordPairScores, "Restore it from a copy.")
        ledger = RunFolder(path).existing_ledger(scores.charges)
        guarantee = ledger.guarantee(scores.delta, scores.accountant)
        counts = HeldOutCounts.read(path)
        return cls(path=path, scores=scores, ledger=ledger, guarantee=guarantee, counts=counts)

    @property
    def privacy(self) -> dict[str, Any]:
        """The guarantee with all that qualifies it, under the same keys as a run's."""
        caveats = self.ledger.caveats()
        return {
            **vars(self.guarantee),
            "private": gives_privacy(self.guarantee.epsilon, caveats),
            "neighbours": common_neighbours(self.ledger),
            "seeded": "seeded" in caveats,
            "caveats": list(caveats),
        }


@dataclass(frozen=True, kw_only=True)
class WordPairSeries:
    """The table at one budget, with a release for each seed."""

    level: str  # of the runs beside it
    tables: dict[int, StoredWordPairs]  # by seed

    @property
    def costliest(self) -> StoredWordPairs:
        """The release whose guarantee holds for each."""
        return max(self.tables.values(), key=lambda table: table.guarantee.epsilon)

    @property
    def epsilon(self) -> float:
        """The true ε of each release alone."""
        return self.costliest.guarantee.epsilon

    @property
    def label(self) -> str:
        """Its name, with its budget."""
        return word_pair_label(self.costliest.scores.target_epsilon or math.inf)

    @property
    def sample(self) -> Sample:
        """The accuracy of each release."""
        tables = self.tables.values()
        return Sample.of([one.scores.top1 for one in tables], [one.counts for one in tables])


def word_pair_label(budget: float) -> str:
    """Return the name of the table at a budget, which is infinite without noise."""
    level = "no noise" if budget == math.inf else f"ε = {budget:.4g}"
    return f"{WORD_PAIR_TITLE}, {level}"


def word_pair_rows(word_pairs: Sequence[WordPairSeries]) -> list[dict[str, Any]]:
    """Return each release's budget, guarantee and score, as a JSON object."""
    return [
        {
            "target_epsilon": table.scores.target_epsilon,
            "seed": seed,
            **table.privacy,
            "words": table.scores.words,
            SCORE: table.scores.top1,
        }
        for series in word_pairs
        for seed, table in series.tables.items()
    ]
