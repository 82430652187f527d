"""Rounds on public users alone, up to a set point or a plateau."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.federation.state import ServerState
from fedpriv.federation.workers.launch import Workers
from fedpriv.runs.config.algorithm import server_optimizer_of
from fedpriv.runs.engine.loop import Step
from fedpriv.runs.engine.round_schedule import decay_factor
from fedpriv.runs.engine.scoring import score
from fedpriv.runs.public.cohorts import PublicCohorts
from fedpriv.runs.store.records import PUBLIC_LOSS
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.training.parameters import load_arrays, to_arrays
from fedpriv.training.task import Task
from fedpriv.training.user_data import count_examples, take_batch

_MOST_ROUNDS, _PATIENCE = 1000, 3  # on the way to a plateau, by default
_CHECK_EVERY, _CHECKED_USERS = 10, 64
_LEAST_GAIN = 0.001  # of the loss


class PublicRounds:
    """The stepper of pretraining. It holds out users only if a plateau or the scores need them."""

    def __init__(
        self, run: RunStore, public: PublicUsers, model: nn.Module, workers: Workers
    ) -> None:
        self._run, self._model = run, model
        settings, training = run.settings.public, run.settings.training
        self._to_plateau = settings.trains_to_plateau
        self.last_round = settings.public_rounds or _MOST_ROUNDS
        holds_out = self._to_plateau or public.self_scored
        trained, held = public.split(run.settings.holdout.held_out if holds_out else 0.0)
        if self._to_plateau and len(held) == 0:
            raise InputError(
                "No public user can be held out to find a plateau; give more public data or a "
                "`held_out` above 0, or set the number of public rounds."
            )
        task = public.select(trained)
        self._held = public.select(held) if len(held) else None
        self._scored = self._held if public.self_scored else task
        self.users, size = len(trained), settings.public_users_per_round
        self.cohorts = PublicCohorts(task, model, run.settings, size, workers)
        self._optimizer = server_optimizer_of(training, settings.public_server_lr)
        self._optimizer.check(to_arrays(model), {})

    def is_done(self, state: ServerState) -> bool:
        """Say whether the last round or a plateau has been reached."""
        return state.round >= self.last_round or self.at_plateau(self._run.history)

    def step(self, state: ServerState) -> Step:
        """Run the next round, and now and then check the validation loss."""
        average, factor = self.cohorts.average(state), self._lr_factor(state.round + 1)
        after = self.cohorts.stepped(state, average, self._optimizer, factor)
        checks = {}
        if self._held and self._to_plateau and after.round % _CHECK_EVERY == 0:
            load_arrays(self._model, after.arrays)
            checks[PUBLIC_LOSS] = _mean_loss(self._held, self._model)
        is_last = after.round == self.last_round or self.at_plateau([*self._run.history, checks])
        return Step(state=after, is_last=is_last, scores=checks)

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Return the task's metrics, on users who do not train."""
        device = self._run.settings.running.device
        return score(self._scored, model, device) if self._scored else {}

    def at_plateau(self, history: Sequence[dict[str, Any]]) -> bool:
        """Say whether the validation loss has stopped improving."""
        patience = self._run.settings.public.public_patience or _PATIENCE
        latest = stalls(history)[-patience:]
        return len(latest) == patience and all(latest)

    def _lr_factor(self, number: int) -> float:
        if self._to_plateau:  # whose end is not known, so the rate cannot fall towards it
            return 0.5 ** sum(stalls(self._run.history))
        return decay_factor(number, self.last_round, self._run.settings.training.server_lr_decay)


def stalls(history: Sequence[dict[str, Any]]) -> list[bool]:
    """Say of each check whether it failed to beat the best loss before it."""
    best, stalled = math.inf, []
    for loss in (line[PUBLIC_LOSS] for line in history if PUBLIC_LOSS in line):
        gained = loss is not None and loss + _LEAST_GAIN * abs(loss) < best
        best = loss if gained else best
        stalled.append(not gained)
    return stalled


def _mean_loss(task: Task, model: nn.Module) -> float:
    losses, sizes = [], []
    with torch.no_grad():
        for user in range(min(len(task.data), _CHECKED_USERS)):
            if examples := count_examples(data := task.user_data(user)):
                losses.append(float(task.loss(model.eval(), take_batch(data, np.arange(examples)))))
                sizes.append(task.user_size(user))
    return float(np.average(losses, weights=sizes)) if sizes else math.nan
