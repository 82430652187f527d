"""Which rounds a private run has left, with what parameters, and what they will cost."""

from bisect import bisect
from collections import Counter
from dataclasses import replace

from fedpriv.accounting.running import RunningTotal
from fedpriv.federation.secret_store import SecretStore
from fedpriv.federation.state import ServerState
from fedpriv.privacy.arrivals import ArrivalCount
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import choose_estimator
from fedpriv.privacy.parameters import RoundParameters, round_parameters
from fedpriv.privacy.release import Costs
from fedpriv.runs.config.constants import Constants
from fedpriv.runs.config.groups import PrivacySettings
from fedpriv.runs.config.schedule import rounds_by_noise
from fedpriv.runs.store.run_store import RunStore, Status


class RoundSchedule:
    """The rest of a run, which is fixed before its next round is charged.

    The `schedule` setting and the decay of the learning rate count charged rounds, so that rounds
    lost in a crash do not change what the whole run costs.
    """

    def __init__(
        self, run: RunStore, constants: Constants, done: int, secrets: SecretStore
    ) -> None:
        """`done` is the number of rounds that are stored."""
        self._privacy, self._training = run.settings.privacy, run.settings.training
        self._mechanism, self._first_step = constants.mechanism, secrets.current.step
        # On devices a seed sets the first model, and never the noise.
        seed = None if run.manifest.on_devices else run.settings.running.seed
        self._first = _first_parameters(self._privacy, constants, seed)
        # A helper is told the number of rounds beforehand, and allows no more.
        self._has_fixed_length = run.manifest.is_masked
        self._done, self._charged = done, run.charged_rounds()
        for phase in self._privacy.schedule:
            self._scheduled(phase.round)  # refuses an impossible phase now
        self.total = RunningTotal(run.ledger, constants.delta, self._privacy.accountant)
        self.rounds_left = 0 if run.status is Status.FINISHED else self._affordable_rounds()
        self.last_round = done + self.rounds_left

    def costs(self, rounds: int) -> Costs:
        """Return what so many more rounds will be charged."""
        rate, first_noise = self._first.release.cost
        by_noise = rounds_by_noise(self._privacy.schedule, first_noise, self._charged, rounds)
        costs: Counter[tuple[float, ...]] = Counter()
        for noise, count in by_noise.items():
            costs += self._mechanism.round_costs(rate, noise or 0.0, self._first_step, count)
        return costs

    def parameters(self, state: ServerState) -> RoundParameters:
        """Return the parameters of the round that follows a state."""
        parameters = self._scheduled(self._charge_number(state))
        if state.adapted_clip_norm is None:
            return parameters
        return parameters.with_clip_norm(state.adapted_clip_norm)

    def lr_factor(self, state: ServerState) -> float:
        """Return that round's factor on the server's learning rate."""
        training = self._training
        return decay_factor(self._charge_number(state), training.rounds, training.server_lr_decay)

    def _charge_number(self, state: ServerState) -> int:
        return self._charged + (state.round - self._done) + 1

    def _scheduled(self, number: int) -> RoundParameters:
        parameters = self._first
        for phase in self._privacy.schedule:
            if phase.round <= number and phase.clip_norm is not None:
                parameters = parameters.with_clip_norm(phase.clip_norm)
            if phase.round <= number and phase.noise_multiplier is not None:
                parameters = replace(parameters, noise_multiplier=phase.noise_multiplier)
        return parameters

    def _affordable_rounds(self) -> int:
        """Return how many rounds to run. A budget has paid for those lost in a crash too."""
        budget, left = self._privacy.epsilon, max(self._training.rounds - self._charged, 0)
        if budget is None:
            return left if self._has_fixed_length else self._training.rounds - self._done

        def epsilon_after(rounds: int) -> float:
            return self.total.expect(self.costs(rounds)).epsilon

        if epsilon_after(left) <= budget:
            return left
        # The mechanism has lost its secrets, and a new history costs more than was planned.
        return bisect(range(1, left), budget, key=epsilon_after)


def _first_parameters(
    privacy: PrivacySettings, constants: Constants, seed: int | None
) -> RoundParameters:
    weights = (constants.total_weight, privacy.min_total_weight)
    parameters = round_parameters(
        users=constants.users,
        users_per_round=constants.users_per_round,
        noise_multiplier=constants.noise_multiplier,
        clipping=Clipping(privacy.clip_norm, privacy.clipping),
        clip_quantile=privacy.clip_quantile,
        clip_count_noise=privacy.clip_count_noise,
        estimator=choose_estimator(privacy.estimator, *weights),
        sampling=privacy.sampling,
        seed=seed,
    )
    arrivals = None if constants.count_share is None else ArrivalCount(constants.count_share)
    is_exact = (privacy.noise or constants.noise) == "exact"
    servers = 2 if privacy.helper else 1
    return replace(parameters, arrivals=arrivals, exact_noise=is_exact, noising_servers=servers)


def decay_factor(number: int, rounds: int, share: float) -> float:
    """Return a round's factor on a rate that falls to 0 over the last `share` of the rounds."""
    if share == 0:
        return 1.0
    return min(max(rounds + 1 - number, 1) / rounds / share, 1)
