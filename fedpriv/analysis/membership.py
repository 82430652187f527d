"""The canary attack: one run with made-up users, and what it shows about epsilon."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from fedpriv.analysis import bounds, checks
from fedpriv.analysis.canaries import Canaries, CanaryTrainer
from fedpriv.analysis.meter import Meter
from fedpriv.analysis.observer import Observer
from fedpriv.federation.populations.population import OpenRound
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.config.constants import run_size
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.runtime import Clients, Runtime, Workload
from fedpriv.runs.engine.simulated import availability_of
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Trainer
from fedpriv.training.task import Task

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_UNKNOWN = 200  # canaries included by a coin; more would weaken the bound at deltas near 0.001
_MOST_KNOWN = 300  # canaries that are always present, for the estimate
_KNOWN_IN_FIXED_COHORTS = 20  # where they take places from the other users
FEW_UNSEEN = 0.02


class _WithCanaries(Task):
    def __init__(self, real: Task, canaries: Canaries, present: list[int]) -> None:
        super().__init__(real.model, range(len(real.data) + len(present)), real.loss)
        self.is_built_in = real.is_built_in
        self._real, self._canaries, self._present = real, canaries, present

    def trainer_with(
        self, hooks: Hooks, model: nn.Module, backend: str = "auto", device: str = "cpu"
    ) -> Trainer:
        # A canary sends the worst that any hook could, straight to the final clip.
        return CanaryTrainer(
            real=self._real.trainer_with(hooks, model, backend, device),
            users=len(self._real.data),
            canaries=self._canaries,
            present=self._present,
        )


class _WatchedClients(Clients):
    """Clients whose canaries count towards no constant, and whose rounds the attack sees."""

    stops_on_divergence = False  # since that is one of an audit's findings

    def __init__(self, inner: Clients, real_users: int, attack: "MembershipAttack") -> None:
        self._inner, self._attack, self.users = inner, attack, real_users
        self.population, self.backend = inner.population, inner.backend
        self.secrets_folder = inner.secrets_folder

    def user_sizes(self) -> Iterator[float]:
        return itertools.islice(self._inner.user_sizes(), self.users)

    def connect(self) -> "Grid":
        return self._inner.connect()

    def observe(self, opened: OpenRound, average: Update) -> None:
        self._attack.observe(opened, average)


@dataclass
class MembershipAttack(Runtime):
    """A runtime that adds canaries to another's users, and leaves every constant as it was."""

    inner: Runtime
    rng: np.random.Generator

    def prepare(self, workload: Workload) -> Clients:
        """Draw the canaries, and return them with the real users."""
        settings, users = workload.settings, len(workload.task.data)
        sizes = [parameter.numel() for parameter in trainable(workload.model).values()]
        canaries = Canaries.draw(sizes, settings.privacy.clipping, self.rng)
        known, rate = _known_canaries_and_rate(settings, users, len(canaries.support))
        self.unseen = (1 - rate) ** settings.training.rounds  # the chance never to take part
        self._present = np.concatenate([self.rng.random(_UNKNOWN) < 0.5, np.ones(known, bool)])
        self._observer = Observer(canaries, len(self._present), rate)
        present = np.flatnonzero(self._present).tolist()
        answers = availability_of(settings.outages).answers
        self.meter = Meter(canaries, present, users, sizes, answers)
        planted = _WithCanaries(workload.task, canaries, present)
        clients = self.inner.prepare(replace(workload, task=planted, data=None))
        return _WatchedClients(clients, users, self)

    def observe(self, opened: OpenRound, average: Update) -> None:
        """Show a round to the attacker, and with its secrets to the meter."""
        self._observer(opened.start, average, opened.round.parameters)
        if not self._observer.overflowed:
            self.meter(opened, average)

    def findings(self, claimed: float, delta: float) -> dict[str, Any]:
        """Return what the finished run gave away, beside what it claims."""
        odds, shifts = self._observer.scores(known=slice(_UNKNOWN, None))
        ranked = self._present[np.argsort(-odds[:_UNKNOWN])]
        # Guess at the two ends, on as many as are nearly sure to be sampled, or to be absent.
        visible = (1 - self.unseen) / 2
        top = max(int(_UNKNOWN * visible - 2 * math.sqrt(_UNKNOWN * visible * (1 - visible))), 1)
        bottom = top if self.unseen <= FEW_UNSEEN else 0  # or they would pass for absent
        guesses = top + bottom
        correct = int(ranked[:top].sum() + np.sum(~ranked[_UNKNOWN - bottom :]))
        lower = bounds.one_run_bound(_UNKNOWN, guesses, correct, delta)
        certain = bounds.one_run_bound(_UNKNOWN, guesses, correct, delta, 1 - checks.LEVEL)
        estimate, cautious = bounds.one_shot_estimate(shifts[self._present], delta, checks.LEVEL)
        is_refuted = max(certain, cautious) > claimed or self._observer.overflowed
        return {
            "faults": ["attack"] if is_refuted else [],
            "epsilon_estimate": estimate,
            "epsilon_lower_bound": lower,
            "confidence": bounds.CONFIDENCE,
            "highest_possible_bound": bounds.one_run_bound(_UNKNOWN, guesses, guesses, delta),
            "guesses": guesses,
            "correct_guesses": correct,
        }


def _known_canaries_and_rate(settings: Settings, users: int, coordinates: int) -> tuple[int, float]:
    """Return how many canaries are always present, and the chance that one answers in a round."""
    size, outages = run_size(settings, users), settings.outages
    if mechanism_named(settings.privacy.mechanism).takes_whoever_is_online:
        known = min(coordinates // 20, _KNOWN_IN_FIXED_COHORTS)
        rivals = users + _UNKNOWN / 2 + known
        rate = min(size.users_per_round / rivals * (1 - outages.dropout), 1)
    else:
        known = min(coordinates // 20, _MOST_KNOWN)
        rate = size.sampling_rate * (1 - outages.dropout) * outages.availability
    return known, max(rate, 1e-12)
