"""Finding a task's faults before any privacy is spent.

During training a user's failure is silent, by design, so a broken loss would only show as a
model made of noise.
"""

import warnings
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedpriv.errors import InputError
from fedpriv.privacy.clipping import Update
from fedpriv.training.layout import Layout
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe, Rehearsal, Trainer

_USERS_TRIED = 8  # so that a few broken users do not stop the run


def check_training(trainer: Trainer, model: nn.Module, users: int, recipe: Recipe) -> Rehearsal:
    """Train a user twice, and discard the results; refuse a task that fails or that remembers.

    Returns the same trial, for workers on other machines to pass before they take any user.
    """
    arrays = to_arrays(model)
    start = Layout.of(arrays).flatten(arrays, np.float32)
    failures: list[Exception] = []
    for user in range(users):
        try:
            if trainer.examples(user) == 0:
                continue
            rehearse = partial(_train, start, user, recipe)
            first, second = rehearse(trainer), rehearse(trainer)
        except Exception as error:
            failures.append(error)
            if len(failures) == _USERS_TRIED:
                break
            continue
        if np.linalg.norm(first - second) > 1e-3 * np.linalg.norm(first):
            raise InputError(
                "Training the same user twice gave different updates, so something carries over "
                "between users, which voids the guarantee. Keep state in the model itself, not in "
                "globals or closures, and draw random numbers from torch's default generator."
            )
        return rehearse
    if not failures:
        raise InputError("No user has any example; check the task's data.")
    raise InputError(
        f"Training fails for every user tried, with {failures[0]!r}. Check that the task's loss "
        "takes (model, batch) and returns one number, and that its data fit the model."
    ) from failures[0]


def _train(start: NDArray[np.float32], user: int, recipe: Recipe, trainer: Trainer) -> Update:
    with warnings.catch_warnings(action="ignore"):
        update = trainer.update(start.copy(), user, recipe, np.random.default_rng(0)).copy()
    if not np.isfinite(update).all():
        raise FloatingPointError("the update is not finite; client_lr may be too high")
    return update
