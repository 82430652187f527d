"""Where a run's users are. A simulation's are here; `fedpriv.deploy` has the devices'."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from fedpriv.data.vocabulary import Encoder
from fedpriv.federation.populations.availability import Availability
from fedpriv.federation.populations.hosted_users import HostedUsers, Probe
from fedpriv.federation.populations.population import Roster
from fedpriv.federation.strategy import Observer
from fedpriv.federation.workers.launch import Nodes
from fedpriv.nextword.task import NextWordTask
from fedpriv.privacy.clipping import Clipping
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_ids import Keys
from fedpriv.runs.store.secrets import state_folder
from fedpriv.runs.tasks.text.task import describe_task
from fedpriv.training.cohort import user_size
from fedpriv.training.constraints import check_padding
from fedpriv.training.layout import Layout
from fedpriv.training.local import TorchTrainer
from fedpriv.training.lost_state import check_lost_state
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe, Trainer
from fedpriv.training.task import Task
from fedpriv.training.trial import Witness, try_users

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_TRIAL_USERS = 100  # a fault of 3% of all users shows in 19 of 20 such samples
_TRIAL_WRITERS = 8  # prepared text is never malformed, so only the settings are on trial


@dataclass(frozen=True, kw_only=True)
class Site:
    """A population, and the way to it."""

    users: int
    sizes: Iterable[float]  # of their data; read only if the total weight is needed
    population: Roster
    backend: str
    connect: Callable[[], "Grid"]
    secrets: Path  # a folder for what must outlast a sitting but never be shared
    observer: Observer | None = None
    keys: Keys | None = None  # of its users, if they are not those of the run's data


# Gets the settings, the task, its model, and the next-word task's encoder.
Placement = Callable[[Settings, Task, nn.Module, Encoder | None], Site]


def simulated(
    nodes: Nodes,
    who: str = "user",
    trial_recipe: Recipe | None = None,
) -> Placement:
    """Return the placement of a task's own users on nodes that are given their trainer.

    `who` is what messages call one of these users. The trial follows `trial_recipe`, if that is
    given, in the place of the run's own.
    """

    def place(settings: Settings, task: Task, model: nn.Module, encoder: Encoder | None) -> Site:
        trainer, recipe = (
            task.trainer(model, settings.backend, settings.device),
            recipe_of(settings),
        )
        users, size = len(task.data), partial(user_size, trainer)
        probe, health_check, description = None, None, ""
        if settings.out is None or not RunFolder(settings.out).summary.exists():  # not finished
            tried = trial_recipe or recipe
            witness, health_check = _trial(task, model, trainer, tried, who, nodes)
            probe = Probe(witness, to_arrays(model), tried)
        if isinstance(task, NextWordTask) and encoder is not None:
            description = describe_task(task, encoder, settings)
        availability = availability_of(settings)
        return Site(
            users=users,
            sizes=map(size, range(users)),
            population=HostedUsers(
                users, size, recipe, description, trainer.key, availability, probe
            ),
            backend=trainer.backend,
            connect=partial(nodes.grid, trainer, health_check),
            secrets=state_folder(),
        )

    return place


def availability_of(settings: Settings) -> Availability:
    """Return when a simulation's users sleep and drop out."""
    return Availability(
        share=settings.availability,
        rounds_per_day=settings.rounds_per_day,
        dropout=settings.dropout,
    )


def _trial(
    task: Task, model: nn.Module, trainer: Trainer, recipe: Recipe, who: str, nodes: Nodes
) -> Witness:
    """Warn of, or refuse, whatever would keep the task's users from training."""
    arrays, is_text = to_arrays(model), isinstance(task, NextWordTask)
    layout = Layout.of(arrays)
    start = layout.flatten(arrays, np.float32)
    sample = _TRIAL_WRITERS if is_text else _TRIAL_USERS
    train = trainer.update if is_text else nodes.isolated(trainer)
    witness = try_users(trainer, train, start, recipe, len(task.data), sample, who)
    if isinstance(trainer, TorchTrainer) and not is_text:
        check_lost_state(*trainer.first_step(witness.user, recipe))
        check_padding(model, lambda: layout.split(witness.health_check(trainer)))
    return witness


def recipe_of(settings: Settings) -> Recipe:
    """Return what each sampled user is asked to do."""
    single_step = settings.algorithm == "fedsgd"
    return Recipe(
        client_lr=settings.client_lr,
        batch_size=None if single_step and settings.fedsgd_data == "all" else settings.batch_size,
        local_epochs=settings.local_epochs,
        single_step=single_step,
        clipping=Clipping(settings.clip_norm, settings.clipping),
        clip_every_batch=settings.clip_every_batch,
        l2_penalty=settings.l2_penalty,
    )
