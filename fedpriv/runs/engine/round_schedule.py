"""What changes from round to round by a plan that is fixed before the first."""

from bisect import bisect
from dataclasses import replace

from fedpriv.accounting.accountants import Costs, Guarantee
from fedpriv.federation.strategy import DPFedAvg
from fedpriv.privacy.round import RoundParameters
from fedpriv.runs.config.schedule import rounds_by_noise
from fedpriv.runs.config.settings import Settings


class RoundSchedule:
    """Sets the strategy's clip norm, noise and learning rate before each round.

    Phases are counted in charged rounds, so that rounds lost in a crash do not change what the
    whole plan costs.
    """

    def __init__(self, settings: Settings, strategy: DPFedAvg, charged: int) -> None:
        self._settings, self.strategy, self._charged = settings, strategy, charged
        self._server_lr = strategy.optimizer.server_lr
        for phase in settings.schedule:
            self._mechanism(phase.round)  # refuses an impossible phase now

    def costs(self, rounds: int) -> Costs:
        """Return what so many more rounds will be charged."""
        if not self._settings.schedule:
            return self.strategy.costs(rounds)
        rate, first = self.strategy.mechanism.release.cost
        counts = rounds_by_noise(self._settings.schedule, first, self._charged, rounds)
        return {(rate, noise or 0.0): count for noise, count in counts.items()}

    def expect(self, rounds: int) -> Guarantee:
        """Return what the ledger will show after them."""
        return self.strategy.expect(self.costs(rounds))

    def rounds_left(self, done: int) -> int:
        """Return how many rounds to run. A budget has paid for those lost in a crash too."""
        settings, budget = self._settings, self._settings.epsilon
        if budget is None:
            return settings.rounds - done
        left = max(settings.rounds - self._charged, 0)
        if self.expect(left).epsilon <= budget:
            return left
        # DP-FTRL has begun a new mechanism, whose rounds cost more than those that were planned.
        return bisect(range(1, left), budget, key=lambda rounds: self.expect(rounds).epsilon)

    def advance(self) -> dict[str, float]:
        """Prepare the next round, and return its public constants if they vary in this run."""
        self._charged += 1
        settings, strategy = self._settings, self.strategy
        mechanism = strategy.mechanism = self._mechanism(self._charged)
        factor = decay_factor(self._charged, settings.rounds, settings.server_lr_decay)
        strategy.optimizer.server_lr = self._server_lr * factor
        if not settings.schedule and mechanism.tracker is None:
            return {}
        release = mechanism.release
        return {"clip_norm": release.clip_norm, "noise_multiplier": release.noise_multiplier}

    def _mechanism(self, number: int) -> RoundParameters:
        mechanism = self.strategy.mechanism
        for phase in self._settings.schedule:
            if phase.round <= number and phase.clip_norm is not None:
                mechanism = mechanism.with_clip_norm(phase.clip_norm)
            if phase.round <= number and phase.noise_multiplier is not None:
                mechanism = replace(mechanism, noise_multiplier=phase.noise_multiplier)
        return mechanism


def decay_factor(number: int, rounds: int, share: float) -> float:
    """Return a round's factor on a rate that falls to 0 over the last `share` of the rounds."""
    return min(max(rounds + 1 - number, 1) / rounds / share, 1) if share else 1.0
