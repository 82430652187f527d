"""The trial: finding a task's faults before any privacy is spent.

During training a user's failure is silent, by design, so a broken loss would only show as a
model made of noise. The trial trains a fixed sample of users, which has nothing to do with any
cohort. What it finds is exact, so it goes to the terminal and is never stored.
"""

import traceback
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError, warn
from fedpriv.privacy.clipping import Update
from fedpriv.training.failures import HookError, NoGpuError, describe_error, is_worker_failure
from fedpriv.training.hooks.shared_state import SharedStateError
from fedpriv.training.recipe import HealthCheck, Recipe, Train, Trainer

_MOST_SEEN = 10_000  # users, in the search for enough who have examples
_MOST_CRASHES = 5  # each costs a new worker
_REPEATED = 3  # users whose first step is taken again at the end of the trial
_JITTER = 1e-3  # of a gradient: a GPU adds up in a different order every time
_ROUNDING = 1e-6  # of the weights


class SoundUser(NamedTuple):
    """A user who trains without fault. A worker that cannot train them is itself at fault."""

    user: int
    health_check: HealthCheck


@dataclass
class _Findings:
    """How the users of a trial fared."""

    trained: list[int] = field(default_factory=list)
    failed: int = 0
    crashes: int = 0  # the failures that were about memory, the GPU or the process
    first_error: Exception | None = None
    empty: int = 0  # who have no examples, and so were not tried
    unmoved: int = 0  # who trained, but whose update is zero
    first_steps: dict[int, Update] = field(default_factory=dict)  # of a few who trained

    @property
    def tried(self) -> int:
        return len(self.trained) + self.failed


def try_users(
    trainer: Trainer,
    train: Train,
    start: NDArray[np.float32],
    recipe: Recipe,
    users: int,
    sample: int,
    who: str,
    *,
    one_step_suffices: bool = True,
) -> SoundUser:
    """Train `sample` of the users and discard the results; warn if some fail, refuse if most do.

    `train` is the trainer's `update`, wherever it is to run. `who` names these users in messages.
    A few users train twice, which they do for a single step if that suffices.
    """
    repeated = _one_step(recipe) if one_step_suffices else recipe
    found = _train_sample(trainer, train, start, recipe, repeated, users, min(sample, users))
    if not found.tried:
        raise InputError(f"No {who} has any example; check the task's data.")
    if error := found.first_error:
        share = f"{found.failed} of the {found.tried} {who}s" if found.trained else f"every {who}"
        failure = f"Training fails for {share} tried, first with {describe_error(error)}."
        if found.failed > len(found.trained):
            raise InputError(f"{failure} {_remedy(error)}") from error
    _require_repeatable(train, start, repeated, found)
    if error:
        warn(f"{failure} Such users add nothing to the model. {_remedy(error)}")
    if recipe.client_lr > 0 and found.unmoved > len(found.trained) / 2:
        warn(
            f"The update is zero for {found.unmoved} of the {found.tried} {who}s tried, so the "
            "model may learn nothing. Check that the loss has a gradient at the first model, and "
            "that `client_lr` is neither tiny nor huge."
        )
    if found.empty > found.tried:
        warn(
            f"{found.empty:,} of the {found.empty + found.tried:,} {who}s looked at have no "
            "examples. They still fill the cohorts; check the task's data."
        )
    user = min(found.trained, key=trainer.examples)  # the quickest, and the least likely to fail
    return SoundUser(user, partial(_check_health, start, user, recipe))


def _train_sample(
    trainer: Trainer,
    train: Train,
    start: NDArray[np.float32],
    recipe: Recipe,
    repeated: Recipe,
    users: int,
    sample: int,
) -> _Findings:
    found = _Findings()
    # Not the first users: data are often sorted by size, date or source.
    order = np.random.default_rng(0).choice(users, min(users, _MOST_SEEN), replace=False)
    for user in order.tolist():
        if found.tried == sample or found.crashes == _MOST_CRASHES:
            break
        try:
            if trainer.examples(user) == 0:
                found.empty += 1
                continue
            moved = bool(_train(train, start, user, recipe).any())
            if len(found.first_steps) < _REPEATED:
                found.first_steps[user] = _train(train, start, user, repeated)
        except (SharedStateError, NoGpuError):
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they may hold the memory that ran out
            found.failed += 1
            found.crashes += is_worker_failure(error)
            found.first_error = found.first_error or error
        else:
            found.trained.append(user)
            found.unmoved += not moved
    return found


def _require_repeatable(
    train: Train, start: NDArray[np.float32], recipe: Recipe, found: _Findings
) -> None:
    """Refuse a task whose first users train differently once the others have trained."""
    rounding, changed = _ROUNDING * np.linalg.norm(1 + np.abs(start)), 0
    for user, first in found.first_steps.items():
        try:
            second = _train(train, start, user, recipe)
        except Exception as error:
            cause = found.first_error or error
            raise InputError(
                f"After {describe_error(cause)}, a user who had trained before fails too, so one "
                "user's failure spreads to others. On a GPU that follows an index or a label out "
                "of range, which `device` cpu explains."
            ) from cause
        changed += bool(np.linalg.norm(first - second) > _JITTER * np.linalg.norm(first) + rounding)
    if changed > len(found.first_steps) / 2:
        raise InputError(
            "Training the same user twice gave different updates, so something carries over "
            "between users, which voids the guarantee. The model, the loss and any hook must keep "
            "no state in globals or closures, and draw random numbers from torch's default "
            "generator."
        )


def _one_step(recipe: Recipe) -> Recipe:
    """Return a recipe for comparing updates: many steps magnify jitter, and tiny ones rounding."""
    return replace(recipe, single_step=True, client_lr=1.0, l2_penalty=0.0)


def _remedy(error: Exception) -> str:
    if isinstance(error, FloatingPointError):
        return "Lower `client_lr`, and check the data and the loss for NaN and infinity."
    if isinstance(error, HookError) and not is_worker_failure(error):
        return error.remedy
    if is_worker_failure(error):
        return "If memory ran out, lower `batch_size`; `device` cpu explains a GPU's other errors."
    return (
        "Check that the task's loss takes (model, batch) and returns one number for a batch of "
        "any size, and that all of a user's examples have the same shape and fit the model."
    )


def _check_health(
    start: NDArray[np.float32], user: int, recipe: Recipe, trainer: Trainer
) -> Update:
    return _train(trainer.update, start, user, recipe)


def _train(train: Train, start: NDArray[np.float32], user: int, recipe: Recipe) -> Update:
    with warnings.catch_warnings(action="ignore"):
        update = train(start.copy(), user, recipe, np.random.default_rng(0)).copy()
    if not np.isfinite(update).all():
        raise FloatingPointError("the update is not finite")
    return update
