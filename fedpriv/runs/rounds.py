"""The rounds of a simulation. Each is charged, computed, stored, and only then shown."""

import json
from typing import TYPE_CHECKING

from fedpriv.federation.stepping import train_round
from fedpriv.federation.strategy import DPFedAvg
from fedpriv.runs.checkpoint import Checkpoint, save_model
from fedpriv.runs.folder import RunFolder, append_record, to_json
from fedpriv.runs.progress import Display
from fedpriv.runs.scoring import score
from fedpriv.runs.state import State
from fedpriv.training.parameters import load_arrays
from fedpriv.training.task import Task

if TYPE_CHECKING:
    from flwr.serverapp import Grid


def run_rounds(
    strategy: DPFedAvg,
    grid: "Grid",
    task: Task,
    state: State,
    last: int,
    eval_every: int,
    folder: RunFolder | None,
    display: Display,
) -> dict[str, float]:
    """Advance `state` to round `last`, and return the final model's scores."""
    done = state.checkpoint.round
    strategy.optimizer.state = dict(state.checkpoint.optimizer)
    display.begin(done, last)
    scores = score(task, state.model) if done == last else {}
    for number in range(done + 1, last + 1):
        arrays, diagnostics = train_round(strategy, grid, number, state.checkpoint.arrays)
        task.constrain(arrays)
        evaluating = number % eval_every == 0 or number == last
        scores = {}
        if evaluating:
            load_arrays(state.model, arrays)
            scores = score(task, state.model)
        spent = strategy.guarantee()
        record = json.loads(to_json({"round": number, **vars(spent), **scores}))
        state.checkpoint = Checkpoint(
            round=number,
            charges=len(state.ledger),
            arrays=arrays,
            optimizer=strategy.optimizer.state,
            record=record,
        )
        if folder is not None:
            state.checkpoint.save(folder.checkpoint)
            append_record(folder.metrics, record)
            if diagnostics:
                append_record(folder.diagnostics, {"round": number, **diagnostics})
            if evaluating:
                save_model(folder.model, state.model)
        state.history.append(record)
        display.round_done(number, spent, scores)
    return scores
