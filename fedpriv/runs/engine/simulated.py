"""Simulated users, many of whom share each node."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from fedpriv.errors import InputError
from fedpriv.federation.populations.availability import Availability
from fedpriv.federation.populations.hosted_users import HostedUsers, Probe
from fedpriv.federation.workers.launch import Nodes, Workers
from fedpriv.runs.config.algorithm import client_functions, hooks_of, recipe_of
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.groups import OutageSettings, RunningSettings, TrainingSettings
from fedpriv.runs.config.settings import Settings, names_with
from fedpriv.runs.engine.runtime import Clients, Runtime, Workload
from fedpriv.runs.store.secrets import state_folder
from fedpriv.runs.tasks.registry import family_for
from fedpriv.training.checks.lost_state import check_lost_state
from fedpriv.training.checks.trial import try_users
from fedpriv.training.cohort import user_size
from fedpriv.training.constraints import check_padding
from fedpriv.training.hooks.copies import warn_of_forgetting
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.hooks.trainers import TransformedTrainer
from fedpriv.training.layout import Arrays, Layout
from fedpriv.training.local import TorchTrainer
from fedpriv.training.on_device import DeviceTrainer
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import HealthCheck, Recipe, Train, Trainer
from fedpriv.training.task import Task
from fedpriv.training.user_order import order_digest

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_TRIAL_USERS = 100  # a fault of 3% of all users shows in 19 of 20 such samples
_BUILT_IN_TRIAL_USERS = 8  # their data are never malformed, so only the settings are on trial


@dataclass(frozen=True)
class Simulation(Runtime):
    """Trains a task's own users on some nodes, after a trial of a few of them."""

    nodes: Nodes
    who: str = "user"  # what messages call one of them
    trial_recipe: Recipe | None = None  # by default the run's own

    def prepare(self, workload: Workload) -> Clients:
        """Return the users, unless most of those tried fail."""
        settings, task = workload.settings, workload.task
        trainer = _trainer_for(workload, workload.hooks)
        recipe = recipe_of(settings.training, settings.privacy)
        probe, health_check = None, None
        if workload.has_rounds_left:
            probe, health_check = self._trial(workload, trainer, self.trial_recipe or recipe)
        population = HostedUsers(
            len(task.data),
            partial(user_size, trainer),
            recipe,
            _describe(workload),
            trainer.key,
            availability_of(settings.outages),
            probe,
        )
        return _SimulatedClients(task, population, self.nodes, trainer, health_check)

    def _trial(
        self, workload: Workload, trainer: Trainer, recipe: Recipe
    ) -> tuple[Probe, HealthCheck]:
        """Warn of, or refuse, whatever would keep the task's users from training."""
        task, arrays = workload.task, to_arrays(workload.model)
        layout = Layout.of(arrays)
        train: Train = trainer.update
        sample = _BUILT_IN_TRIAL_USERS
        if workload.hooks.functions:
            on_trial = _trainer_for(workload, replace(workload.hooks, on_trial=True))
            train, sample = self.nodes.isolated(on_trial), _TRIAL_USERS
        elif not task.is_built_in:
            train, sample = self.nodes.isolated(trainer), _TRIAL_USERS
        elif workload.settings.running.device != "cpu":  # which only the workers need have
            train = self.nodes.isolated(trainer)
        start = layout.flatten(arrays, np.float32)
        sound = try_users(
            trainer,
            train,
            start,
            recipe,
            len(task.data),
            sample,
            self.who,
            one_step_suffices="local_update" not in workload.hooks.names,
        )
        if "update_transform" in workload.hooks.names:
            warn_of_forgetting(workload.hooks, len(start))
        local = trainer.inner if isinstance(trainer, TransformedTrainer) else trainer
        if isinstance(local, TorchTrainer | DeviceTrainer) and not task.is_built_in:
            here = local.on_cpu() if isinstance(local, DeviceTrainer) else local
            check_lost_state(*here.first_step(sound.user, recipe))

            def update() -> Arrays:
                with warnings.catch_warnings(action="ignore"):
                    rng = np.random.default_rng(0)
                    return layout.split(self.nodes.isolated(local)(start, sound.user, recipe, rng))

            check_padding(workload.model, update)
        return Probe(sound.user, arrays, recipe), sound.health_check


def _trainer_for(workload: Workload, hooks: Hooks) -> Trainer:
    running = workload.settings.running
    return workload.task.trainer_with(hooks, workload.model, running.backend, running.device)


class _SimulatedClients(Clients):
    def __init__(
        self,
        task: Task,
        population: HostedUsers,
        nodes: Nodes,
        trainer: Trainer,
        health_check: HealthCheck | None,
    ) -> None:
        self._task, self.users, self.population = task, len(task.data), population
        self.backend, self.secrets_folder = trainer.backend, state_folder()
        self._nodes, self._trainer, self._health_check = nodes, trainer, health_check

    def user_sizes(self) -> Iterator[float]:
        return (user_size(self._trainer, user) for user in range(self.users))

    def order_digest(self) -> str:
        return order_digest(self._task)

    def connect(self) -> "Grid":
        return self._nodes.grid(self._trainer, self._health_check)


def availability_of(outages: OutageSettings) -> Availability:
    """Return when a simulation's users sleep and drop out."""
    return Availability(
        share=outages.availability, rounds_per_day=outages.rounds_per_day, dropout=outages.dropout
    )


def _describe(workload: Workload) -> str:
    """Return what `described_trainer` needs on this machine. It includes no secret."""
    data = None if workload.data is None else workload.data.describe_for_nodes()
    return json.dumps([workload.settings.flat(names_with(Trait.FOR_NODES)), data])


@lru_cache(maxsize=1)
def described_trainer(description: str) -> Trainer:
    """Return the trainer for a node that Flower's engine has started."""
    values, data = json.loads(description)
    settings = Settings.from_flat(values)
    refuse_functions_on_nodes(settings.training)
    task = family_for(values).task_on_node(data, settings)
    running = settings.running
    return task.trainer_with(
        hooks_of(settings.training), task.model(), running.backend, running.device
    )


def refuse_functions_on_nodes(training: TrainingSettings) -> None:
    """Keep a node of Flower's from importing what a message names."""
    for name in client_functions(training):
        raise InputError(f"'flwr run' takes no function as `{name}`; use 'fedpriv simulate'.")


def workers_for(running: RunningSettings) -> Workers:
    """Return the workers that the settings ask for. They start when they are first needed."""
    return Workers(running.workers, running.device, running.ray_address)
