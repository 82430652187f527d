"""The trainer for the sampled softmax, whose steps the kernel or PyTorch takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedpriv.nextword.sampled_softmax import SampledBatch, WordSampler
from fedpriv.nextword.sequences import UserSequences
from fedpriv.privacy.updates import SparseUpdate, Update, dense
from fedpriv.training.recipe import Job, Recipe, one_by_one


class SparseSgd(Protocol):
    """Local SGD that copies and steps only the embeddings of the sampled words."""

    backend: str

    def train_sampled(
        self, start: NDArray[np.float32], batches: list[SampledBatch], recipe: Recipe
    ) -> SparseUpdate:
        """Take a step on each batch, and return the weights minus `start`."""


@dataclass(frozen=True)
class SampledTrainer:
    """Draws each batch's words, and hands on sparse updates."""

    users: UserSequences
    sampler: WordSampler
    sgd: SparseSgd

    @property
    def backend(self) -> str:
        """The name of whatever takes the steps."""
        return self.sgd.backend

    def key(self, user: int) -> int:
        """Return the hash of the user's id."""
        return self.users.key(user)

    def examples(self, user: int) -> int:
        """Return the user's number of words."""
        return self.users.tokens(user)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Run the recipe on the user's words, and return the trained weights minus `start`."""
        return dense(self._sparse_update(start, user, recipe, rng))

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, SparseUpdate]]:
        """Yield (user, update) for every job that does not fail."""
        return one_by_one(self._sparse_update, start, jobs, recipe)

    def _sparse_update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> SparseUpdate:
        batches = self.sampler.sample_each(self.users.batches(user, recipe, rng), rng)
        return self.sgd.train_sampled(start, batches, recipe)
