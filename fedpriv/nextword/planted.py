"""Users' words with canary sentences inserted at the start, for privacy audits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.vocabulary import SENTENCE_START, pack_ids
from fedpriv.nextword.sequences import UserSequences


class PlantedSequences(UserSequences):
    """The `real` users, some with `sentences` before their words and within their token limit."""

    def __init__(
        self, real: UserSequences, sentences: Mapping[int, Sequence[NDArray[np.int64]]]
    ) -> None:
        vars(self).update(vars(real))
        self._prefixes = {}
        for user, own in sentences.items():
            ids = np.concatenate([np.insert(sentence, 0, SENTENCE_START) for sentence in own])
            self._prefixes[user] = pack_ids(ids, [0, len(ids)])[0]

    def _words(self, user: int) -> NDArray[Any]:
        words = super()._words(user)
        if user not in self._prefixes:
            return words
        return np.concatenate([self._prefixes[user], words])[: self._tokens_per_user]
