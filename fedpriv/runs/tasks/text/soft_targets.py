"""A teacher's text as public passages whose targets follow the teacher's own distribution.

Each passage trains in DRAWS versions, with the same inputs and other draws as targets. On average
that is the cross-entropy with soft targets, and every backend can train it as it does any text.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.holdout import user_key
from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import UNKNOWN, Encoder, unpack
from fedpriv.nextword.sequences import Passages, RetargetedPassages
from fedpriv.runs.store.generated import DRAWS, Batch
from fedpriv.runs.tasks.public_users import Entries
from fedpriv.runs.tasks.text.passages import PublicPassages

Targets = NDArray[np.int32]  # [words, DRAWS]


@dataclass(frozen=True, kw_only=True)
class _SoftPassages(PublicPassages):
    """Entry i is the version i % DRAWS of its passage."""

    targets: list[Targets]  # for each author

    def passages(self, entries: Entries, tokens: int, unroll: int) -> Passages:
        places = (self.store, self.authors[entries], self.starts[entries])
        return RetargetedPassages(*places, tokens, unroll, self.targets, entries % DRAWS)


def with_soft_targets(
    plain: PublicPassages, batches: Sequence[Batch], encoder: Encoder
) -> PublicPassages:
    """Return the passages of these batches' text, each in all of its versions."""
    entries: dict[str, Any] = {
        name: np.repeat(vars(plain)[name], DRAWS) for name in ("owners", "authors", "starts")
    }
    return _SoftPassages(**vars(plain) | entries, targets=_targets(plain.store, batches, encoder))


def _targets(store: TokenStore, batches: Sequence[Batch], encoder: Encoder) -> list[Targets]:
    """Turn each drawn token into a word. A word without draws stays its own target."""
    words = [unpack(store.words(author))[0] for author in range(len(store))]
    targets = np.repeat(np.concatenate(words, dtype=np.int32)[:, None], DRAWS, axis=1)
    ends = np.cumsum(store.lengths())
    entries: dict[int, list[str]] = defaultdict(list)
    for batch in batches:
        entries[user_key(batch.user)] += batch.draws
    numbers: dict[str, int] = {}
    tokens = np.full((len(targets), 1 + DRAWS), -1, np.int32)
    for key, own, end in zip(store.keys.tolist(), words, ends, strict=True):
        if len(entries[key]) == len(own):  # or else the text now splits into other words
            for place, entry in enumerate(entries[key], start=end - len(own)):
                if len(spelt := entry.split()) == 1 + DRAWS:
                    tokens[place] = [numbers.setdefault(token, len(numbers)) for token in spelt]
    drawn = tokens[:, 0] >= 0
    if drawn.any():
        alone = _first_words(list(numbers), encoder)
        targets[drawn] = _completed(tokens[drawn, 1:], tokens[drawn, 0], targets[drawn, 0], alone)
    return np.split(targets, ends[:-1])


def _first_words(tokens: list[str], encoder: Encoder) -> NDArray[np.int64]:
    """Return the id that each token has as a word by itself."""
    packed, counts = encoder.pack(tokens)
    ids = np.append(unpack(packed)[0], UNKNOWN)
    return np.where(counts > 0, ids[np.cumsum(counts) - counts], UNKNOWN)


def _completed(
    drawn: Targets, firsts: NDArray[np.int32], words: NDArray[np.int32], alone: NDArray[np.int64]
) -> Targets:
    """Return for each drawn token one of the text's words that began with it, at random.

    So "don" becomes "don't", and "I" is "i" or "i'm" as often as in the text. The token by itself
    counts as one more such word.
    """
    firsts, words = np.append(firsts, np.arange(len(alone))), np.append(words, alone)
    counts, by_token = np.bincount(firsts), words[np.argsort(firsts, kind="stable")]
    offsets = np.random.default_rng(0).integers(counts[drawn])
    completed: Targets = by_token[(np.cumsum(counts) - counts)[drawn] + offsets]
    return completed
