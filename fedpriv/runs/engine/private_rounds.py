"""A private round of a run: from one state, through the server, to the next."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from torch import nn

from fedpriv.errors import InputError
from fedpriv.federation.optimizers import ServerOptimizer
from fedpriv.federation.secret_store import SecretStore
from fedpriv.federation.server import Server
from fedpriv.federation.state import ServerState
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.release import Release
from fedpriv.privacy.round import Round
from fedpriv.runs.config.constants import Constants
from fedpriv.runs.engine.arrivals import ArrivalWatch
from fedpriv.runs.engine.loop import Step
from fedpriv.runs.engine.round_schedule import RoundSchedule
from fedpriv.runs.engine.runtime import Clients
from fedpriv.runs.engine.scoring import score
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.store.scope import scope_of
from fedpriv.training.constraints import keep_constraints
from fedpriv.training.task import Task


class DivergenceError(InputError):
    """A released model is not finite. Unlike the trial's findings, that may be stored."""


class Postprocessing(Protocol):
    """Changes a noised average, which costs no privacy."""

    def apply(self, average: Update, state: ServerState, parameters: RoundParameters) -> Update:
        """Return the average to step with, in the round that follows `state`."""


@dataclass(frozen=True, kw_only=True)
class PrivateSetup:
    """A private run that is ready for its rounds, none of which is charged yet."""

    run: RunStore
    constants: Constants
    task: Task
    model: nn.Module
    clients: Clients
    secrets: SecretStore
    schedule: RoundSchedule
    optimizer: ServerOptimizer
    postprocessing: Postprocessing | None


class PrivateRounds:
    """The stepper of a private run. Creating it connects to the clients."""

    def __init__(self, setup: PrivateSetup) -> None:
        self._setup, run = setup, setup.run
        setup.clients.expect(setup.constants, setup.schedule.rounds_left)
        self._grid = setup.clients.connect()
        self._arrivals = ArrivalWatch(setup.constants.mechanism, setup.constants.users_per_round)
        self._server = Server(
            mechanism=setup.constants.mechanism,
            population=setup.clients.population,
            users_per_round=setup.constants.users_per_round,
            weight_cap=run.settings.privacy.weight_cap,
            charge=self._charge,
            secrets=setup.secrets,
            begin_round=setup.clients.begin_round,
        )

    def is_done(self, state: ServerState) -> bool:
        """Say whether the schedule has no round left."""
        return state.round >= self._setup.schedule.last_round

    def step(self, state: ServerState) -> Step:
        """Charge the next round, collect its noised average, and step the model."""
        setup, settings = self._setup, self._setup.run.settings
        self._require_worth_charging(state)
        setup.clients.offer(state.arrays)  # a full disk then costs no charge
        parameters = setup.schedule.parameters(state)
        opened, replies = self._server.start_round(
            parameters, state.round + 1, state.arrays, self._grid
        )
        spent = setup.schedule.total.so_far()  # the accountant works while the nodes do
        average = self._server.close_round(opened, replies)
        setup.clients.observe(opened, average)
        if setup.postprocessing is not None:
            average = setup.postprocessing.apply(average, state, parameters)

        after = state.after(average, setup.optimizer, setup.schedule.lr_factor(state))
        setup.task.constrain(after.arrays)
        keep_constraints(setup.model, after.arrays)
        if parameters.tracker is not None:
            adapted = opened.round.next_parameters.clipping.clip_norm
            after = replace(after, adapted_clip_norm=adapted)

        varying = {}
        if settings.privacy.schedule or parameters.tracker is not None:
            release = parameters.release
            varying = {"clip_norm": release.clip_norm, "noise_multiplier": release.noise_multiplier}
        if (count := opened.round.noised_updates) is not None:
            varying["noised_updates"] = count
        if opened.round.is_spoilt:
            varying["spoilt"] = True
        diagnostics = opened.round.nonprivate_diagnostics() if settings.running.diagnostics else {}
        return Step(
            state=after,
            is_last=self.is_done(after),
            spent=spent,
            constants=varying,
            remark=self._watch_arrivals(opened.round),
            diagnostics=diagnostics,
        )

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Return the task's scores."""
        return score(self._setup.task, model, self._setup.run.settings.running.device)

    def _charge(self, release: Release) -> int:
        """Charge a round, with the caveats that the run has by now."""
        run = self._setup.run
        scope = scope_of(run.manifest, diagnostics=run.settings.running.diagnostics)
        return run.ledger.charge(release, run=run.manifest.id, scope=scope)

    def _watch_arrivals(self, finished: Round) -> str:
        """Note how many updates a round on devices had, and return that in words."""
        parameters, count = finished.parameters, finished.noised_updates
        if count is None or parameters.arrivals is None:
            return ""
        noise_std = (
            parameters.update_multiplier * parameters.noise_excess / parameters.arrivals.share
        )
        error = self._arrivals.add(count, noise_std, finished.known_uploads)
        if finished.is_spoilt:
            return "SPOILT by a false upload or a false answer from the helper, and scaled down"
        expected = self._setup.constants.users_per_round
        remark = f"{count:,} ± {error:.0f} of {expected:,g} updates arrived"
        if finished.known_uploads is not None:
            remark += f", in {finished.known_uploads:,} masked uploads"
        return remark

    def _require_worth_charging(self, state: ServerState) -> None:
        """Refuse a round for a model that nobody trains, or whose secrets would not fit."""
        if self._setup.clients.stops_without_updates:
            self._arrivals.require_updates()
        constants = self._setup.constants
        size = constants.mechanism.secret_bytes(state.coordinates, constants.users)
        self._setup.secrets.require_space(size)
        if constants.noise_multiplier == 0 or not self._setup.clients.stops_on_divergence:
            return
        if not all(np.isfinite(array).all() for array in state.arrays.values()):
            self._setup.secrets.delete()  # the run can never go on, so nothing else would
            raise DivergenceError(
                f"The model is not finite after round {state.round}, so further rounds would be "
                "charged for nothing. Start a new run with a lower `server_lr` or `clip_norm`."
            )
