"""The clipped sum of the users that one simulation node hosts."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.clipping import ClippedSum, user_weight
from fedpriv.training.recipe import Recipe, Trainer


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
    total = ClippedSum(recipe.clipping, sizes)
    for user in users:
        try:
            examples = trainer.examples(user)
            if examples == 0:
                continue
            rng = np.random.default_rng([local_seed, trainer.key(user)])
            with warnings.catch_warnings(action="ignore"):
                update = trainer.update(start, user, recipe, rng)
        except Exception:
            # Stopping, or even a warning, would reveal that this user was sampled.
            continue
        total.add(update, user_weight(examples, weight_cap))
    return total
