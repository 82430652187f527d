"""From characters to ids, in the packed form of the token store."""

import unicodedata
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from fedpriv.data.vocabulary import FIRST_WORD, SENTENCE_START, UNKNOWN, Packed
from fedpriv.errors import InputError

ASCII = "\n" + "".join(map(chr, range(ord(" "), ord("~") + 1)))


class Alphabet:
    """An Encoder of single characters; character i has the id FIRST_WORD + i."""

    def __init__(self, characters: str | None = None) -> None:
        chosen = ASCII if characters is None else _normalized(characters)
        self.characters = "".join(dict.fromkeys(chosen))
        if len(self.characters) < 2:
            raise InputError("`alphabet` needs at least two characters; give them as one string.")
        self._ids = {letter: FIRST_WORD + index for index, letter in enumerate(self.characters)}

    def __len__(self) -> int:
        return FIRST_WORD + len(self.characters)

    def identity(self) -> str:
        """Return a cache key."""
        return f"characters {self.characters}"

    def pack(self, texts: Sequence[str]) -> Packed:
        """Return the texts' packed characters, joined, and the number in each text."""
        texts = list(map(_normalized, texts))
        ids = np.fromiter(map(self._ids.get, "".join(texts), repeat(UNKNOWN)), np.uint32)
        return 2 * ids, np.fromiter(map(len, texts), np.int64)

    def context(self, text: str) -> list[int]:
        """Return the inputs that the model would see in training, up to the end of `text`."""
        return [SENTENCE_START, *map(self._ids.get, _normalized(text), repeat(UNKNOWN))]

    def spell(self, word: int) -> str | None:
        """Return the character with this id, or None for a special token."""
        return self.characters[word - FIRST_WORD] if word >= FIRST_WORD else None


def _normalized(text: str) -> str:
    """Spell each accented letter and each line break in one way."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
