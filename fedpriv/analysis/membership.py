"""The canary attack: one run with made-up users, and what it shows about epsilon."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from fedpriv.analysis import bounds, checks
from fedpriv.analysis.canaries import Canaries, CanaryTrainer
from fedpriv.analysis.meter import Meter
from fedpriv.analysis.observer import Observer
from fedpriv.data.vocabulary import Encoder
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.round import Round
from fedpriv.runs.config.constants import population_constants
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.simulated import Placement, Site, availability_of
from fedpriv.training.parameters import trainable
from fedpriv.training.recipe import Trainer
from fedpriv.training.task import Task

_UNKNOWN = 200  # canaries included by a coin; more would weaken the bound at deltas near 0.001
_MOST_KNOWN = 300  # canaries that are always present, for the estimate
_KNOWN_UNDER_FTRL = 20  # where they take turns from the others
FEW_UNSEEN = 0.02


class _WithCanaries(Task):
    def __init__(self, real: Task, canaries: Canaries, present: list[int]) -> None:
        super().__init__(real.model, range(len(real.data) + len(present)), real.loss)
        self._real, self._canaries, self._present = real, canaries, present

    def trainer(self, model: nn.Module, backend: str = "auto", device: str = "cpu") -> Trainer:
        return CanaryTrainer(
            real=self._real.trainer(model, backend, device),
            users=len(self._real.data),
            canaries=self._canaries,
            present=self._present,
        )


@dataclass
class MembershipAttack:
    """A placement that adds canaries to another's users, and leaves every constant as it was."""

    inner: Placement
    rng: np.random.Generator

    def __call__(
        self, settings: Settings, task: Task, model: nn.Module, encoder: Encoder | None
    ) -> Site:
        sizes = [parameter.numel() for parameter in trainable(model).values()]
        canaries = Canaries.draw(sizes, settings.clipping, self.rng)
        users, ftrl = len(task.data), settings.mechanism == "ftrl"
        known = min(len(canaries.support) // 20, _KNOWN_UNDER_FTRL if ftrl else _MOST_KNOWN)
        constants = population_constants(settings, users)
        rivals = users + _UNKNOWN / 2 + known if ftrl else constants["users"]
        rate = constants["users_per_round"] / rivals * (1 - settings.dropout)
        rate = max(min(rate, 1) * (1 if ftrl else settings.availability), 1e-12)
        self.unseen = (1 - rate) ** settings.rounds  # the chance that a canary never takes part
        self._present = np.concatenate([self.rng.random(_UNKNOWN) < 0.5, np.ones(known, bool)])
        self._observer = Observer(canaries, len(self._present), rate)
        present = np.flatnonzero(self._present).tolist()
        self.meter = Meter(canaries, present, users, sizes, availability_of(settings).answers)
        planted = _WithCanaries(task, canaries, present)
        site = self.inner(settings, planted, model, None)
        real_sizes = itertools.islice(site.sizes, users)
        return replace(site, users=users, sizes=real_sizes, observer=self._observe)

    def _observe(self, model: Update, average: Update, finished: Round) -> None:
        self._observer(model, average, finished.mechanism)
        if not self._observer.overflowed:
            self.meter(model, average, finished)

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
        return {
            "faults": ["attack"]
            if max(certain, cautious) > claimed or self._observer.overflowed
            else [],
            "epsilon_estimate": estimate,
            "epsilon_lower_bound": lower,
            "confidence": bounds.CONFIDENCE,
            "highest_possible_bound": bounds.one_run_bound(_UNKNOWN, guesses, guesses, delta),
            "guesses": guesses,
            "correct_guesses": correct,
        }
