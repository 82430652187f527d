"""About how long a run would take, from a few rounds whose results are thrown away."""

import copy
import time
from dataclasses import dataclass, replace
from statistics import median

from fedpriv.federation.optimizer_choice import choose_optimizer
from fedpriv.federation.workers.launch import Workers
from fedpriv.runs.engine.private_rounds import PrivateRounds
from fedpriv.runs.engine.scoring import trial_score
from fedpriv.runs.engine.simulated import Simulation
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.train import set_up

_MOST_ROUNDS, _ENOUGH_SECONDS = 8, 10.0
_CLOSING_SECONDS = 1.0  # for a run's files and plots


@dataclass(frozen=True)
class RunTimes:
    """Seconds for a whole run, without any public rounds."""

    run: float
    trial: float  # which is evaluated only at its end


def time_run(run: RunStore, inputs: Inputs, display: Display, workers: Workers) -> RunTimes:
    """Time a run that has no folder and no shared ledger.

    Only the time comes out. Each round starts from the first model, which is also the one that is
    evaluated, and none of the caller's own code sees an average.
    """
    began = time.monotonic()
    setup, state, *_ = set_up(run, inputs, Simulation(workers), display)
    prepared = time.monotonic()
    trial_score(setup.task, setup.model, run.settings.running.device)
    evaluation = time.monotonic() - prepared
    display.stage("Timing a few rounds")
    training = run.settings.training
    plain = choose_optimizer("plain", None, 0.0, training.server_beta2, None)
    task = copy.copy(setup.task)
    task.constrain = lambda arrays: None  # type: ignore[method-assign]
    rounds, seconds = PrivateRounds(replace(setup, task=task, optimizer=plain)), list[float]()
    while len(seconds) < 2 or (len(seconds) < _MOST_ROUNDS and sum(seconds) < _ENOUGH_SECONDS):
        before = time.monotonic()
        rounds.step(state)
        seconds.append(time.monotonic() - before)
    # The first round warms the workers up. The end scores all users together, and then each.
    trial = prepared - began + training.rounds * median(seconds[1:]) + 2 * evaluation
    trial += _CLOSING_SECONDS
    return RunTimes(trial + (training.rounds - 1) // training.eval_every * evaluation, trial)
