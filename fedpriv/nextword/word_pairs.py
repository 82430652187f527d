"""The simplest next-word predictor: a table of word pairs (bigrams) with noise on every cell."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.vocabulary import FIRST_WORD, PADDING, UNKNOWN
from fedpriv.nextword.sequences import Pair
from fedpriv.privacy.release import Charger
from fedpriv.privacy.word_pairs import PairCounter

TOKENS_PER_USER = 1600
# The cells grow with the square of the words, and so do those that pass the threshold by chance.
# At this size they take 32 MB, and noise alone fills a cell in 6% of the rows.
MOST_WORDS = 2000
_THRESHOLD = 4  # standard deviations of the noise


@dataclass(frozen=True)
class WordPairTable:
    """Suggests one word after each id that it knows. Any later id counts as an unknown word."""

    following: NDArray[np.intp]  # by the previous id

    @classmethod
    def train(
        cls, users: Iterable[Pair], words: int, counter: PairCounter, charge: Charger
    ) -> Self:
        """Release the users' counts over the vocabulary's first `words`, and keep what stands out.

        The counts have a row for each previous id, and a column for each word.
        """
        rows = FIRST_WORD + words
        cells = (_cells(inputs, targets, words) for inputs, targets in users)
        counts = counter.count(cells, rows * words, charge).reshape(rows, words)
        return cls.from_counts(counts, counter.release.noise_std)

    @classmethod
    def from_counts(cls, counts: NDArray[np.float64], noise_std: float) -> Self:
        """Choose each row's largest count among those that noise is unlikely to explain.

        A row without any gets the word with the most such counts in all, or else the first word.
        """
        kept = np.where(counts >= _THRESHOLD * noise_std, counts, 0)
        most_frequent = kept.sum(axis=0).argmax()
        return cls(FIRST_WORD + np.where(kept.any(axis=1), kept.argmax(axis=1), most_frequent))

    def top1(self, test_set: Pair) -> float:
        """Return the share of the targets that it suggests. As for a model, unknown ones count."""
        right, total = self.count_top1(test_set)
        return right / total

    def count_top1(self, sequences: Pair) -> tuple[int, int]:
        """Return how many of the targets it suggests, and how many there are."""
        inputs, targets = sequences
        suggested = self.following[_within(inputs, len(self.following))]
        return int((suggested == targets).sum()), int((targets != PADDING).sum())


def _cells(inputs: NDArray[Any], targets: NDArray[Any], words: int) -> NDArray[np.intp]:
    """Return the cell of each pair whose second word the table could suggest."""
    rows = FIRST_WORD + words
    counted = (targets >= FIRST_WORD) & (targets < rows)
    places = (_within(inputs[counted], rows), targets[counted] - FIRST_WORD)
    return np.asarray(np.ravel_multi_index(places, (rows, words)))


def _within(ids: NDArray[Any], known: int) -> NDArray[Any]:
    return np.where(ids < known, ids, UNKNOWN)
