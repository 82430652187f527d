"""From words to ids, and the packed form in which the store keeps them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, repeat
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.tokens import BREAK, TOKENIZER_VERSION, tokenize

PADDING, UNKNOWN, SENTENCE_START = 0, 1, 2
FIRST_WORD = 3

Packed = tuple[NDArray[Any], NDArray[np.int64]]


class Encoder(Protocol):
    """Turns text into ids from FIRST_WORD on: a vocabulary, or a pretrained model's tokeniser."""

    def __len__(self) -> int:
        """Return the number of ids, the special ones included."""

    def identity(self) -> str:
        """Return a cache key, which differs between encoders that could give different ids."""

    def pack(self, texts: Sequence[str]) -> Packed:
        """Return the texts' packed words, joined, and the number of words in each text."""

    def context(self, text: str) -> list[int]:
        """Return the inputs that the model would see in training, up to the word after `text`."""

    def spell(self, word: int) -> str | None:
        """Return the word with this id, or None if it is not one to suggest."""


def packed_dtype(encoder: Encoder) -> np.dtype[Any]:
    """Return the narrowest type that holds a packed word."""
    return np.dtype("<u2" if 2 * len(encoder) <= 2**16 else "<u4")


def pack_ids(ids: NDArray[np.int64], ends: Sequence[int]) -> Packed:
    """Pack texts whose sentences each begin with SENTENCE_START; `ends` starts with 0.

    A packed word is twice its id, plus one if it starts a sentence.
    """
    places = np.flatnonzero(ids != SENTENCE_START)
    packed = 2 * ids[places] + (ids[places - 1] == SENTENCE_START)
    return packed.astype(np.uint32), np.diff(np.searchsorted(places, ends))


def unpack(packed: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the ids of packed words, and which of them start a sentence."""
    return packed >> 1, (packed & 1).astype(bool)


class Vocabulary:
    """The words that the LSTM knows; word i has the id FIRST_WORD + i."""

    def __init__(self, words: Sequence[str], language: str = "en") -> None:
        self.words, self.language = tuple(words), language
        self._ids = {word: FIRST_WORD + index for index, word in enumerate(self.words)}
        self._ids[BREAK] = SENTENCE_START

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def identity(self) -> str:
        """Return the tokeniser's version, the language and the words, as one string."""
        return " ".join([str(TOKENIZER_VERSION), self.language, *self.words])

    def spell(self, word: int) -> str | None:
        """Return the word with this id, or None for a special token."""
        return self.words[word - FIRST_WORD] if word >= FIRST_WORD else None

    def context(self, text: str) -> list[int]:
        """Return the inputs that the model would see in training, up to the word after `text`."""
        ids = list(self._look_up([BREAK, *tokenize(text, self.language)]))
        following = [*ids[1:], UNKNOWN]
        return [now for now, then in zip(ids, following, strict=True) if then != SENTENCE_START]

    def pack(self, texts: Sequence[str]) -> Packed:
        """Return the texts' packed words, joined, and the number of words in each text."""
        tokens: list[str] = []
        ends = [0]
        for text in texts:
            tokens.append(BREAK)
            tokens += tokenize(text, self.language)
            ends.append(len(tokens))
        return pack_ids(np.fromiter(self._look_up(tokens), np.int64, len(tokens)), ends)

    def _look_up(self, tokens: list[str]) -> Iterator[int]:
        return map(self._ids.get, tokens, repeat(UNKNOWN))


class OpenVocabulary(Vocabulary):
    """Gives every new word the next id. What it has seen is as private as the text."""

    def __init__(self, language: str) -> None:
        super().__init__([], language)
        self._ids = defaultdict(count(FIRST_WORD).__next__, self._ids)

    def __len__(self) -> int:
        return 2**31  # an upper bound, since the number of words is not known in advance

    def seen(self) -> list[str]:
        """Return the words so far, in the order of their ids."""
        return list(self._ids)[1:]

    def _look_up(self, tokens: list[str]) -> Iterator[int]:
        return map(self._ids.__getitem__, tokens)
