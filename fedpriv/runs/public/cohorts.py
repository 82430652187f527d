"""The average update of some public users. It is neither noised nor charged."""

from dataclasses import replace

from torch import nn

from fedpriv.federation.optimizers import ServerOptimizer
from fedpriv.federation.server import Server
from fedpriv.federation.state import ServerState
from fedpriv.federation.workers.launch import Workers
from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.privacy.estimators import ExactAverage
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.poisson import PoissonSampling
from fedpriv.privacy.randomness import Randomness
from fedpriv.runs.config.algorithm import hooks_of
from fedpriv.runs.config.groups import OutageSettings
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.runtime import Workload
from fedpriv.runs.engine.simulated import Simulation
from fedpriv.training.task import Task


class PublicCohorts:
    """Trains and clips `size` of a task's users at a time, just as private users would be."""

    def __init__(
        self, task: Task, model: nn.Module, settings: Settings, size: float, workers: Workers
    ) -> None:
        reliable = replace(settings, outages=OutageSettings())
        workload = Workload(
            settings=reliable, task=task, model=model, hooks=hooks_of(settings.training)
        )
        self._clients = Simulation(workers, "public user").prepare(workload)
        self._task, self._settings, self._grid = task, settings, self._clients.connect()
        self.size = min(max(round(size), 1), self._clients.users)
        self.backend = self._clients.backend

    def average(self, state: ServerState, clipping: Clipping | None = None) -> Update:
        """Return the average update of the round that follows a state."""
        privacy, number = self._settings.privacy, state.round + 1
        parameters = RoundParameters(
            sampling_rate=self.size / self._clients.users,
            sampling="fixed",
            noise_multiplier=0.0,
            clipping=clipping or Clipping(privacy.clip_norm, privacy.clipping),
            estimator=ExactAverage(),
            randomness=Randomness(self._settings.running.seed),
        )
        server = Server(
            mechanism=PoissonSampling(),
            population=self._clients.population,
            users_per_round=self.size,
            weight_cap=privacy.weight_cap,
            # No ledger hears of it. No charge has a negative position, so a seed gives these
            # rounds streams of their own.
            charge=lambda _: -number,
        )
        return server.close_round(*server.start_round(parameters, number, state.arrays, self._grid))

    def stepped(
        self, state: ServerState, average: Update, optimizer: ServerOptimizer, lr_factor: float = 1
    ) -> ServerState:
        """Return the state after the server's step, within the task's constraints."""
        after = state.after(average, optimizer, lr_factor)
        self._task.constrain(after.arrays)
        return after
