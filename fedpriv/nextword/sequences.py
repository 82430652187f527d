"""Users' words cut into the fixed-length sequences that the model trains on."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import PADDING, SENTENCE_START, unpack
from fedpriv.training.recipe import Recipe

Pair = tuple[NDArray[np.int32], NDArray[np.int32]]


def cut_sequences(packed: NDArray[Any], unroll: int) -> Pair:
    """Return (inputs, targets), each [sequences, unroll], with the last sequence padded.

    Every word is a target once. Its input is the word before it, or the sentence-start token.
    """
    words, starts_sentence = unpack(packed)
    both = np.full((2, math.ceil(len(words) / unroll) * unroll), PADDING, dtype=np.int32)
    both[0, : len(words)] = np.where(starts_sentence, SENTENCE_START, np.roll(words, 1))
    both[0, :1] = SENTENCE_START  # a passage may begin in the middle of a sentence
    both[1, : len(words)] = words
    inputs, targets = both.reshape(2, -1, unroll)
    return inputs, targets


class UserSequences(Sequence[Pair]):
    """Some of a store's users, each limited to their first `tokens_per_user` words."""

    def __init__(
        self, store: TokenStore, users: NDArray[np.intp], tokens_per_user: int, unroll: int
    ) -> None:
        self.store, self._users = store, users
        self._tokens_per_user, self._unroll = tokens_per_user, unroll

    def __len__(self) -> int:
        return len(self._users)

    @overload
    def __getitem__(self, user: int) -> Pair: ...
    @overload
    def __getitem__(self, user: slice) -> list[Pair]: ...
    def __getitem__(self, user: int | slice) -> Pair | list[Pair]:
        if isinstance(user, slice):
            return [self[index] for index in range(len(self))[user]]
        return self._sequences(user)

    def batches(self, user: int, recipe: Recipe, rng: np.random.Generator) -> list[Pair]:
        """Return the sequences of each of the user's steps."""
        inputs, targets = self[user]
        return [(inputs[rows], targets[rows]) for rows in recipe.batches(len(inputs), rng)]

    def tokens(self, user: int) -> int:
        """Return the number of words that the user trains on."""
        return len(self._words(user))

    def all_tokens(self) -> NDArray[np.int64]:
        """Return `tokens` for every user."""
        return np.minimum(self.store.lengths()[self._users], self._tokens_per_user)

    def key(self, user: int) -> int:
        """Return the hash of the user's id."""
        return int(self.store.keys[self._users[user]])

    def _sequences(self, user: int) -> Pair:
        return cut_sequences(self._words(user), self._unroll)

    def _words(self, user: int) -> NDArray[Any]:
        return self.store.words(int(self._users[user]))[: self._tokens_per_user]


class Passages(UserSequences):
    """Passages of public text that train as if each were a user; `starts` are their offsets."""

    def __init__(
        self,
        store: TokenStore,
        users: NDArray[np.intp],
        starts: NDArray[np.intp],
        tokens_per_user: int,
        unroll: int,
    ) -> None:
        super().__init__(store, users, tokens_per_user, unroll)
        self._starts = starts

    def all_tokens(self) -> NDArray[np.int64]:
        """Return `tokens` for every passage."""
        left: NDArray[np.int64] = self.store.lengths()[self._users] - self._starts
        return np.minimum(left, self._tokens_per_user)

    def key(self, user: int) -> int:
        """Return a number that identifies the passage."""
        return super().key(user) ^ int(self._starts[user])

    def _words(self, user: int) -> NDArray[Any]:
        words = self.store.words(int(self._users[user]))
        return words[self._starts[user] :][: self._tokens_per_user]


class RetargetedPassages(Passages):
    """Passages whose targets are not their own words.

    `targets` has an array [words, versions] for each of the store's users, and `versions` says
    which column each passage takes.
    """

    def __init__(
        self,
        store: TokenStore,
        users: NDArray[np.intp],
        starts: NDArray[np.intp],
        tokens_per_user: int,
        unroll: int,
        targets: Sequence[NDArray[np.int32]],
        versions: NDArray[np.intp],
    ) -> None:
        super().__init__(store, users, starts, tokens_per_user, unroll)
        self._targets, self._versions = targets, versions

    def key(self, user: int) -> int:
        """Return a number that identifies the passage and its version."""
        return super().key(user) ^ (int(self._versions[user]) << 32)

    def _sequences(self, user: int) -> Pair:
        inputs, targets = super()._sequences(user)
        others = self._targets[self._users[user]][self._starts[user] :, self._versions[user]]
        words = self.tokens(user)
        targets.flat[:words] = others[:words]
        return inputs, targets
