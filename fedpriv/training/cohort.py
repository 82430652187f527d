"""The clipped sum of the users that one simulation node hosts."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.clipping import ClippedSum, user_weight
from fedpriv.training.failures import is_worker_failure
from fedpriv.training.recipe import ChunkTrainer, Recipe, Trainer, one_by_one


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
    jobs = [
        (user, np.random.default_rng([local_seed, trainer.key(user)]))
        for user, size in examples.items()
        if size > 0
    ]
    train = (
        trainer.updates
        if isinstance(trainer, ChunkTrainer)
        else partial(one_by_one, trainer.update)
    )
    total = ClippedSum(recipe.clipping, sizes)
    with warnings.catch_warnings(action="ignore"):  # a warning would reveal who was sampled
        for user, update in train(start, jobs, recipe):
            total.add(update, user_weight(examples[user], weight_cap))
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
