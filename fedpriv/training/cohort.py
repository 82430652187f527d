"""The clipped sum of the users that one simulation node hosts."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.clipping import ClippedSum, user_weight
from fedpriv.training.failures import is_worker_failure
from fedpriv.training.recipe import ChunkTrainer, Job, Recipe, Trainer, one_by_one


@runtime_checkable
class SummingTrainer(Protocol):
    """A Trainer whose updates are clipped and summed where they are made, such as on a GPU."""

    def add_updates(
        self,
        total: ClippedSum,
        start: NDArray[np.float32],
        jobs: list[Job],
        recipe: Recipe,
        weights: Mapping[int, float],
    ) -> None:
        """Add the update of every job that does not fail, with its user's weight."""


def sum_updates(
    trainer: Trainer,
    start: NDArray[np.float32],
    sizes: Sequence[int],
    users: Iterable[int],
    recipe: Recipe,
    *,
    weight_cap: float | None,
    local_seed: int,
) -> ClippedSum:
    """Train each user from `start`, and validate and clip their update before it joins the sum.

    A user's shuffling and dropout follow from `local_seed` and their key, so the result does not
    depend on which users share a node.
    """
    examples = {user: _size_on_worker(trainer, user) for user in users}
    weights = {user: user_weight(size, weight_cap) for user, size in examples.items() if size > 0}
    # Users of like size follow each other, so that a trainer can batch them.
    by_size = sorted(weights, key=examples.__getitem__, reverse=True)
    jobs = [(user, np.random.default_rng([local_seed, trainer.key(user)])) for user in by_size]
    total = ClippedSum(recipe.clipping, sizes)
    with warnings.catch_warnings(action="ignore"):  # a warning would reveal who was sampled
        if isinstance(trainer, SummingTrainer):
            trainer.add_updates(total, start, jobs, recipe, weights)
            return total
        train = (
            trainer.updates
            if isinstance(trainer, ChunkTrainer)
            else partial(one_by_one, trainer.update)
        )
        for user, update in train(start, jobs, recipe):
            total.add(update, weights[user])
    return total


def user_size(trainer: Trainer, user: int) -> int:
    """Return a user's amount of data, or 0 if it cannot be read."""
    try:
        return trainer.examples(user)
    except Exception:
        return 0


def _size_on_worker(trainer: Trainer, user: int) -> int:
    """Like `user_size`, but raise if the failure is the worker's, such as lack of memory."""
    try:
        return trainer.examples(user)
    except Exception as error:
        if is_worker_failure(error):
            raise
        return 0
