"""What a sampled user is asked to do, and the interface of whatever does it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.updates import SparseUpdate, Update
from fedpriv.training.failures import leaving_out_failed_user

Job = tuple[int, np.random.Generator]  # a user, and the stream for their shuffling and dropout
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Local SGD: some epochs for FedAvg, or a single step for FedSGD."""

    client_lr: float
    batch_size: int | None  # None puts all of a user's examples in one batch
    local_epochs: int
    single_step: bool
    clipping: Clipping
    clip_every_batch: bool
    l2_penalty: float = 0.0

    @property
    def shrinkage(self) -> float:
        """The factor on the update after each step: the proximal step for the L2 penalty."""
        return 1 / (1 + self.client_lr * self.l2_penalty)

    def batches(self, examples: int, rng: np.random.Generator) -> list[NDArray[np.intp]]:
        """Return the example indices of each step, shuffled anew for every epoch."""
        size = self.batch_size or examples
        orders = (rng.permutation(examples) for _ in range(self.local_epochs))
        batches = [order[i : i + size] for order in orders for i in range(0, examples, size)]
        return batches[:1] if self.single_step else batches


class Trainer(Protocol):
    """Trains any of a population's users, one at a time, each from the same start.

    An update may depend on that user's data alone: nothing may carry over from the last user.
    """

    @property
    def backend(self) -> str:
        """The name that a run reports, such as "pytorch" or "native-avx2"."""

    def key(self, user: int) -> int:
        """Return a number that identifies the user whoever else is in the population."""

    def examples(self, user: int) -> int:
        """Return the amount of data that the user's weight is computed from."""

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Return the change that training makes, not yet clipped; valid until the next call."""


# A Trainer's `update`, wherever it runs.
Train = Callable[[NDArray[np.float32], int, Recipe, np.random.Generator], Update]
# Trains one user who is known to work, and raises if this trainer cannot.
HealthCheck = Callable[[Trainer], Update]


@runtime_checkable
class ChunkTrainer(Protocol):
    """A Trainer that is quicker with many users at a time, or whose updates may be sparse."""

    def updates(
        self, start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
    ) -> Iterator[tuple[int, Update | SparseUpdate]]:
        """Yield (user, update) for every job that does not fail."""


def one_by_one(
    update: Callable[..., Result], start: NDArray[np.float32], jobs: list[Job], recipe: Recipe
) -> Iterator[tuple[int, Result]]:
    """Do the jobs with a function like `Trainer.update`, leaving out users who fail."""
    for user, rng in jobs:
        result = None
        with leaving_out_failed_user():
            result = update(start, user, recipe, rng)
        if result is not None:
            yield user, result
