"""The average update of some public users. It is neither noised nor charged."""

import numpy as np
from torch import nn

from fedpriv.federation.stepping import uncharged_average
from fedpriv.federation.workers.launch import Workers
from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.privacy.estimators import ExactAverage
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.round import RoundParameters
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.simulated import simulated
from fedpriv.training.layout import Arrays, Layout
from fedpriv.training.task import Task


class PublicCohorts:
    """Trains and clips `size` of a task's users at a time, just as private users would be."""

    def __init__(
        self, task: Task, model: nn.Module, settings: Settings, size: float, workers: Workers
    ) -> None:
        reliable = settings.model_copy(update={"dropout": 0.0, "availability": 1.0})
        self._site = simulated(workers, "public user")(reliable, task, model, None)
        self._task, self._settings, self._grid = task, settings, self._site.connect()
        self.size, self.backend = min(max(round(size), 1), self._site.users), self._site.backend

    def average(self, number: int, arrays: Arrays, clipping: Clipping | None = None) -> Update:
        """Return a round's average update from this model."""
        settings = self._settings
        mechanism = RoundParameters(
            sampling_rate=self.size / self._site.users,
            sampling="fixed",
            noise_multiplier=0.0,
            clipping=clipping or Clipping(settings.clip_norm, settings.clipping),
            estimator=ExactAverage(),
            randomness=Randomness(settings.seed),
        )
        return uncharged_average(
            mechanism, self._site.population, self._grid, number, arrays, settings.weight_cap
        )

    def stepped(self, arrays: Arrays, step: Update) -> Arrays:
        """Return the model after a server's step, within the task's constraints."""
        layout = Layout.of(arrays)
        moved = layout.split((layout.flatten(arrays, np.float64) + step).astype(np.float32))
        self._task.constrain(moved)
        return moved
