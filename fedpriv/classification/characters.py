"""A next-character model, and a store's text as its users."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.classification.networks import CharacterLSTM
from fedpriv.classification.task import ClassificationTask, Objective
from fedpriv.data.alphabet import Alphabet
from fedpriv.data.spellings import has_id
from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import FIRST_WORD, PADDING
from fedpriv.nextword.metrics import gather_test_set
from fedpriv.nextword.sequences import Pair, UserSequences

_CHARACTERS_PER_BATCH = 1 << 13


class CharacterUsers(UserSequences):
    """Users whose tokens are characters."""

    def size(self, user: int) -> int:
        """Return the number of characters that the user trains on."""
        return self.tokens(user)

    @property
    def keys(self) -> NDArray[np.uint64]:
        """The hashes of the users' ids."""
        return self.store.keys[self._users]

    def with_ids(self) -> Self:
        """Return the users without the one who stands for all text that has no author."""
        named = self._users[has_id(self.keys)]
        return type(self)(self.store, named, self._tokens_per_user, self._unroll)


@dataclass(frozen=True, kw_only=True)
class CharacterModel:
    """Everything about a next-character model but its weights."""

    alphabet: str
    embedding_size: int
    state_size: int
    unroll: int

    @classmethod
    def from_json(cls, facts: Mapping[str, Any]) -> Self:
        """Return the model whose fields are among these."""
        return cls(**{field.name: facts[field.name] for field in fields(cls)})

    @property
    def encoder(self) -> Alphabet:
        """What turns text into the network's ids."""
        return Alphabet(self.alphabet)

    def build(self) -> nn.Module:
        """Return a new network."""
        return CharacterLSTM(len(self.encoder), self.embedding_size, self.state_size)

    def users(self, store: TokenStore, chosen: NDArray[np.intp], most: int) -> CharacterUsers:
        """Return some of a store's users, each with their first `most` characters."""
        return CharacterUsers(store, chosen, most, self.unroll)

    def task(
        self, users: CharacterUsers, scored: CharacterUsers | None = None
    ) -> ClassificationTask:
        """Return the task on these users. Scored text without an id counts only in the total."""
        objective = Objective(padding=PADDING, first_class=FIRST_WORD)
        test_set = gather_test_set(scored, int(scored.all_tokens().sum())) if scored else None
        if scored is None or test_set is None:
            return ClassificationTask(self.build, users, objective)
        batches = partial(_batches, test_set)
        return ClassificationTask(self.build, users, objective, batches, scored.with_ids())


def _batches(test_set: Pair) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    inputs, targets = map(torch.from_numpy, test_set)
    step = max(_CHARACTERS_PER_BATCH // inputs.shape[1], 1)
    return zip(inputs.split(step), targets.split(step), strict=True)
