"""The rounds of a simulation. Each is charged, computed, stored, and only then shown."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fedpriv.accounting.accountants import Guarantee
from fedpriv.durable import reserved_space
from fedpriv.federation.optimizers import STATE_VECTORS
from fedpriv.federation.stepping import train_round
from fedpriv.runs.engine.round_schedule import RoundSchedule
from fedpriv.runs.engine.scoring import score
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.store.checkpoint import Checkpoint, save_model
from fedpriv.runs.store.folder import append_record, to_json, write_records
from fedpriv.runs.store.restore import State, keep_snapshot
from fedpriv.runs.store.secrets import HistoryFile
from fedpriv.training.constraints import keep_constraints
from fedpriv.training.parameters import load_arrays
from fedpriv.training.task import Task

if TYPE_CHECKING:
    from flwr.serverapp import Grid


def run_rounds(
    run: OpenRun,
    course: RoundSchedule,
    grid: "Grid",
    task: Task,
    state: State,
    secrets: HistoryFile,
    last: int,
) -> Iterator[tuple[Guarantee, dict[str, float]]]:
    """Advance `state` to round `last`, yielding each stored round's ε and any scores."""
    strategy, settings, folder = course.strategy, run.settings, run.folder
    strategy.optimizer.state = dict(state.checkpoint.optimizer)
    if state.checkpoint.adapted_clip_norm is not None:
        strategy.mechanism = strategy.mechanism.with_clip_norm(state.checkpoint.adapted_clip_norm)
    for number in range(state.checkpoint.round + 1, last + 1):
        varying = course.advance()
        # A round whose result could not be stored must not be charged.
        with reserved_space(folder.path if folder else None, _bytes_to_store(run, state)):
            if folder is not None and settings.mechanism == "ftrl":
                secrets.require_space(_parameters(state), (run.manifest.resolved or {})["users"])
            arrays, diagnostics = train_round(strategy, grid, number, state.checkpoint.arrays)
        task.constrain(arrays)
        keep_constraints(state.model, arrays)
        evaluating = number % settings.eval_every == 0 or number == last
        scores, failure = {}, None
        if evaluating:
            load_arrays(state.model, arrays)
            try:
                scores = score(task, state.model)
            except Exception as error:
                failure = error  # the round is paid for, so it is stored first
        spent, mechanism = strategy.guarantee(), strategy.mechanism
        record = json.loads(to_json({"round": number, **vars(spent), **varying, **scores}))
        checkpoint = Checkpoint(
            round=number,
            charges=len(state.ledger),
            arrays=arrays,
            optimizer=strategy.optimizer.state,
            record=record,
            adapted_clip_norm=mechanism.clipping.clip_norm if mechanism.tracker else None,
        )
        store_round(run, state, checkpoint, evaluated=evaluating)
        if folder is not None and diagnostics:
            append_record(folder.diagnostics, {"round": number, **diagnostics})
        if failure is not None:
            raise failure
        yield spent, scores


def _parameters(state: State) -> int:
    return sum(array.size for array in state.checkpoint.arrays.values())


def _bytes_to_store(run: OpenRun, state: State) -> int:
    """Return the most that a round's new files take, while the old ones are still there."""
    if run.folder is None:
        return 0
    checkpoint = run.folder.checkpoint.stat().st_size
    if not state.checkpoint.optimizer:  # the first round adds the optimiser's state
        checkpoint += 8 * STATE_VECTORS[run.settings.server_optimizer] * _parameters(state)
    copies = 2 if run.settings.snapshot_every else 1
    return copies * checkpoint + run.folder.model.stat().st_size


def store_round(run: OpenRun, state: State, checkpoint: Checkpoint, *, evaluated: bool) -> None:
    """Make a round the state's latest. If it was evaluated, `state.model` has its weights."""
    state.checkpoint, record = checkpoint, checkpoint.record or {}
    if run.folder is not None:
        checkpoint.save(run.folder.checkpoint)
        append_record(run.folder.metrics, record)
        if evaluated:
            save_model(run.folder.model, state.model)
        keep_snapshot(run, checkpoint)
    state.history.append(record)


def score_last_round(run: OpenRun, task: Task, state: State) -> dict[str, float]:
    """Evaluate a run that has no round left, as one does whose last was lost in a crash."""
    scores = score(task, state.model)
    if run.folder is not None and state.history:
        state.history[-1] |= json.loads(to_json(scores))
        state.checkpoint = replace(state.checkpoint, record=state.history[-1])
        state.checkpoint.save(run.folder.checkpoint)
        write_records(run.folder.metrics, state.history)
    return scores
