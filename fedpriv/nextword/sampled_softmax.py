"""Choosing the words that a batch's softmax covers, and correcting their logits.

The vocabulary is cut by rank into ranges that widen as words get rarer, as under Zipf's law; the
most frequent words have a range each. A batch draws one word from every range, which stands for
the whole range: the log of its width is added to its logit. The batch's own words are always
there, and stand for themselves. The softmax's denominator is then estimated without bias.

Only ranks are used, which are public. Counts from the corpus would let one user's text change
everybody's update.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.vocabulary import FIRST_WORD
from fedpriv.nextword.sequences import Pair

Ids = NDArray[np.int32]


class SampledBatch(NamedTuple):
    """A batch on a vocabulary of its own, in which the special tokens keep their ids."""

    inputs: Ids  # positions in `words`
    targets: Ids
    words: Ids  # distinct, in rising order
    offsets: NDArray[np.float32]  # added to their logits


class WordSampler:
    """Draws `size` words for each batch, and adds the special tokens and the batch's own words."""

    def __init__(self, vocabulary: int, size: int) -> None:
        if not 0 < size <= vocabulary - FIRST_WORD:
            raise ValueError(f"cannot draw {size} words from a vocabulary of {vocabulary} ids")
        edges = list(range(FIRST_WORD + 1))
        for ranges_left in range(size, 0, -1):
            growth = (vocabulary / edges[-1]) ** (1 / ranges_left)
            edges.append(max(round(edges[-1] * growth), edges[-1] + 1))
        self.ranges = len(edges) - 1
        self._firsts = np.array(edges[:-1], np.int32)
        self._widths = np.diff(edges)
        self._log_widths = np.log(self._widths, dtype=np.float32)

    def sample_each(self, batches: list[Pair], rng: np.random.Generator) -> list[SampledBatch]:
        """Return one user's batches, each with words of its own."""
        return [self._sample(batch, rng) for batch in batches]

    def _sample(self, batch: Pair, rng: np.random.Generator) -> SampledBatch:
        drawn = self._firsts + (rng.random(self.ranges) * self._widths).astype(np.int32)
        own = np.stack(batch)
        words = _distinct(np.concatenate([drawn, own.ravel()]))
        inputs, targets = positions = words.searchsorted(own).astype(np.int32)
        offsets = np.zeros(len(words), np.float32)
        offsets[words.searchsorted(drawn)] = self._log_widths
        offsets[positions] = 0
        return SampledBatch(inputs, targets, words, offsets)


def sampler_for(vocabulary: int, size: int | None) -> WordSampler | None:
    """Return the sampler of so many words, or None where the softmax covers all of them."""
    if size is None or FIRST_WORD + size >= vocabulary:
        return None
    return WordSampler(vocabulary, size)


@dataclass(frozen=True)
class TouchedRows:
    """The embedding's rows that one user's batches can change."""

    rows: Ids  # distinct, in rising order
    positions: Ids  # of each batch's words in `rows`, one batch after another

    @classmethod
    def of(cls, batches: list[SampledBatch]) -> "TouchedRows":
        """Join the batches' words."""
        words = np.concatenate([batch.words for batch in batches])
        is_used = np.zeros(words.max() + 1, bool)
        is_used[words] = True
        rows = np.flatnonzero(is_used).astype(np.int32)
        place = np.empty(len(is_used), np.int32)
        place[rows] = np.arange(len(rows))
        return cls(rows, place[words])


def _distinct(ids: Ids) -> Ids:
    """Do what `np.unique` does, in a fifth of its time."""
    ids = np.sort(ids)
    return np.append(ids[0], ids[1:][ids[1:] != ids[:-1]])
