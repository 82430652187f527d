"""From text to word ids."""

import html
import re
import unicodedata
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

PADDING, UNKNOWN, SENTENCE_START = 0, 1, 2
FIRST_WORD = 3

# Part of the token store's cache key: change it whenever any text would be cut differently.
TOKENIZER_VERSION = 1

BREAK = "\n"  # stands between sentences in a list of tokens
_LINK = re.compile(r"(?:https?://|www\.)\S*[^\s.,;:!?)\]>\"']")
_TOKEN = re.compile(r"\w+(?:'\w+)*|<\w+>|\n")
_SENTENCE_END = re.compile(r"[.!?](?!\w)|\r")
_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'"))


def tokenize(text: str) -> list[str]:
    """Return lower-case words, with BREAK where a sentence or a line ends.

    Punctuation is dropped. A link becomes "<url>", which like any <placeholder> is one token.
    """
    if "&" in text:
        text = html.unescape(text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_APOSTROPHES))
    text = text.casefold()
    if "://" in text or "www." in text:
        text = _LINK.sub("<url>", text)
    return _TOKEN.findall(_SENTENCE_END.sub(BREAK, text))


class Vocabulary:
    """The words that the model knows; word i has the id FIRST_WORD + i."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = tuple(words)
        self._ids = {word: FIRST_WORD + index for index, word in enumerate(self.words)}
        self._ids[BREAK] = SENTENCE_START

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds a packed word."""
        return np.dtype("<u2" if 2 * len(self) <= 2**16 else "<u4")

    def context(self, text: str) -> list[int]:
        """Return the inputs that the model would see in training, up to the word after `text`."""
        ids = [self._ids.get(token, UNKNOWN) for token in [BREAK, *tokenize(text)]]
        following = [*ids[1:], UNKNOWN]
        return [now for now, then in zip(ids, following, strict=True) if then != SENTENCE_START]

    def pack(self, texts: Sequence[str]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Return the texts' words, joined, and the number of words in each text.

        A packed word is twice its id, plus one if it starts a sentence.
        """
        tokens: list[str] = []
        ends = np.zeros(len(texts) + 1, dtype=np.int64)
        for index, text in enumerate(texts, start=1):
            tokens.append(BREAK)
            tokens += tokenize(text)
            ends[index] = len(tokens)
        ids = np.fromiter(map(self._ids.get, tokens, repeat(UNKNOWN)), np.int64, len(tokens))
        places = np.flatnonzero(ids != SENTENCE_START)
        packed = 2 * ids[places] + (ids[places - 1] == SENTENCE_START)
        return packed.astype(self.dtype), np.diff(np.searchsorted(places, ends))


def unpack(packed: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the ids of packed words, and which of them start a sentence."""
    return packed >> 1, (packed & 1).astype(bool)
