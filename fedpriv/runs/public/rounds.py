"""Rounds on public users alone, up to a set point or a plateau."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.federation.optimizers import ServerOptimizer
from fedpriv.federation.workers.launch import Workers
from fedpriv.runs.engine.private_rounds import store_round
from fedpriv.runs.engine.round_schedule import decay_factor
from fedpriv.runs.engine.scoring import score
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.cohorts import PublicCohorts
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.folder import PUBLIC_LOSS, to_json
from fedpriv.runs.store.restore import State
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.training.parameters import load_arrays
from fedpriv.training.task import Task
from fedpriv.training.user_data import count_examples, take_batch

_MOST_ROUNDS, _PATIENCE = 1000, 3  # on the way to a plateau, by default
_CHECK_EVERY, _CHECKED_USERS = 10, 64
_LEAST_GAIN = 0.001  # of the loss


class PublicRounds:
    """Sets public users aside only if a plateau or the scores need them."""

    def __init__(
        self, run: OpenRun, public: PublicUsers, model: nn.Module, workers: Workers
    ) -> None:
        self._run, settings = run, run.settings
        self._to_plateau = settings.public_rounds is None or settings.public_patience is not None
        self._last = settings.public_rounds or _MOST_ROUNDS
        share = settings.held_out * (self._to_plateau or public.self_scored)
        training, held = public.split(share)
        if self._to_plateau and len(held) == 0:
            raise InputError(
                "No public user can be held out to find a plateau; give more public data or a "
                "`held_out` above 0, or set the number of public rounds."
            )
        task = public.select(training)
        self._held = public.select(held) if len(held) else None
        self._scored = self._held if public.self_scored else task
        self.users, size = len(training), settings.public_users_per_round
        self.cohorts = PublicCohorts(task, model, settings, size, workers)

    def scores(self, model: nn.Module) -> dict[str, float]:
        """Return the task's metrics, on users who do not train."""
        return score(self._scored, model) if self._scored else {}

    def at_plateau(self, history: Sequence[dict[str, Any]]) -> bool:
        """Say whether the validation loss has stopped improving."""
        patience = self._run.settings.public_patience or _PATIENCE
        return stalls(history)[-patience:] == [True] * patience

    def advance(self, state: State, display: Display) -> None:
        """Run and store the rounds that are left."""
        settings = self._run.settings
        rate = settings.public_server_lr or settings.server_lr
        optimizer = ServerOptimizer(settings.server_optimizer, rate, settings.server_momentum)
        optimizer.state, rate = dict(state.checkpoint.optimizer), optimizer.server_lr
        display.begin(state.checkpoint.round, self._last)
        while state.checkpoint.round < self._last and not self.at_plateau(state.history):
            number, before = state.checkpoint.round + 1, state.checkpoint.arrays
            optimizer.server_lr = rate * self._rate_factor(number, state.history)
            step = optimizer.step(self.cohorts.average(number, before))
            arrays = self.cohorts.stepped(before, step)
            load_arrays(state.model, arrays)
            found = {}
            if self._held and self._to_plateau and number % _CHECK_EVERY == 0:
                found[PUBLIC_LOSS] = _mean_loss(self._held, state.model)
            ending = number == self._last or self.at_plateau([*state.history, found])
            if evaluating := ending or number % settings.eval_every == 0:
                found = self.scores(state.model) | found
            checkpoint = Checkpoint(
                round=number,
                charges=len(state.ledger),
                arrays=arrays,
                optimizer=optimizer.state,
                record=json.loads(to_json({"round": number, **found})),
            )
            store_round(self._run, state, checkpoint, evaluated=evaluating)
            display.round_done(number, None, found)

    def _rate_factor(self, number: int, history: Sequence[dict[str, Any]]) -> float:
        if self._to_plateau:  # whose end is not known, so the rate cannot fall towards it
            return 0.5 ** sum(stalls(history))
        return decay_factor(number, self._last, self._run.settings.server_lr_decay)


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
