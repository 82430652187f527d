"""Finding a task's faults before any privacy is spent.

During training a user's failure is silent, by design, so a broken loss would only show as a
model made of noise.
"""

import numpy as np
from torch import nn

from fedpriv.errors import InputError
from fedpriv.training.layout import Layout
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe, Trainer

_USERS_TRIED = 8  # the run is refused only if all of them fail, so no one user can stop it


def check_training(trainer: Trainer, model: nn.Module, users: int, recipe: Recipe) -> None:
    """Train users until one succeeds, and discard the result."""
    arrays = to_arrays(model)
    start = Layout.of(arrays).flatten(arrays, np.float32)
    failures: list[Exception] = []
    for user in range(users):
        try:
            if trainer.examples(user) > 0:
                trainer.update(start, user, recipe, np.random.default_rng(0))
                return
        except Exception as error:
            failures.append(error)
            if len(failures) == _USERS_TRIED:
                break
    if not failures:
        raise InputError("No user has any example; check the task's data.")
    raise InputError(
        f"Training fails for every user tried, with {failures[0]!r}. Check that the task's loss "
        "takes (model, batch) and returns one number, and that its data fit the model."
    ) from failures[0]


def user_size(trainer: Trainer, user: int) -> int:
    """Return a user's amount of data, which is none if it cannot be read."""
    try:
        return trainer.examples(user)
    except Exception:
        return 0
