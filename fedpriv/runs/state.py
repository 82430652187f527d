"""The state that a run starts its rounds from: new, taken from another run, or resumed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.runs.checkpoint import Checkpoint, load_model, save_model
from fedpriv.runs.folder import RunFolder, read_records, write_records
from fedpriv.runs.opening import OpenRun
from fedpriv.training.layout import Layout
from fedpriv.training.parameters import check_model, load_arrays, to_arrays
from fedpriv.training.task import Task


@dataclass
class State:
    """The model, what it has cost, and how it got here."""

    model: nn.Module
    ledger: Ledger
    checkpoint: Checkpoint
    history: list[dict[str, Any]]

    def charged_rounds(self, run_id: str) -> int:
        """Return how many rounds the run has paid for, those lost in a crash included."""
        return sum(c.run == run_id and c.release.kind == "round" for c in self.ledger)


def open_ledger(run: OpenRun) -> Ledger:
    """Return the run's ledger, which is on disk from the start if the run has a folder."""
    if run.started is not None:
        return run.started.existing_ledger()
    return Ledger(run.folder.ledger if run.folder else None)


def load_state(run: OpenRun, task: Task, ledger: Ledger) -> State:
    """Return the run's state. For a new run, `store_new_state` then writes it."""
    with torch.random.fork_rng(devices=[], enabled=run.settings.seed is not None):
        if run.settings.seed is not None:
            torch.default_generator.manual_seed(run.settings.seed)
        model = check_model(task.model())
    if run.started is not None:
        return _resume(run.started, model, ledger)
    if run.settings.init is not None:
        ledger.include(_take_over(RunFolder(run.settings.init), model))
    start = Checkpoint(
        round=0, charges=len(ledger), arrays=to_arrays(model), optimizer={}, record=None
    )
    return State(model, ledger, start, [])


def store_new_state(folder: RunFolder, state: State) -> None:
    """Write what resuming needs."""
    save_model(folder.model, state.model)
    state.checkpoint.save(folder.checkpoint)
    write_records(folder.metrics, [])


def _resume(folder: RunFolder, model: nn.Module, ledger: Ledger) -> State:
    checkpoint = Checkpoint.load(folder.checkpoint)
    _covering(ledger, folder, checkpoint.charges)
    load_model(folder.model, model)  # for frozen weights and buffers, which no checkpoint has
    if Layout.of(to_arrays(model)) != Layout.of(checkpoint.arrays):
        raise InputError("The model's trainable parameters differ from this run's; use its task.")
    load_arrays(model, checkpoint.arrays)
    history = [line for line in read_records(folder.metrics) if line["round"] < checkpoint.round]
    if checkpoint.record is not None:
        history.append(checkpoint.record)
    write_records(folder.metrics, history)
    return State(model, ledger, checkpoint, history)


def _take_over(parent: RunFolder, model: nn.Module) -> Ledger:
    """Load another run's latest model, and return the ledger that paid for it."""
    load_model(parent.model, model)
    try:
        latest = Checkpoint.load(parent.checkpoint)
    except InputError:
        return _covering(parent.existing_ledger(), parent, len(read_records(parent.metrics)))
    weights = {name: torch.from_numpy(array) for name, array in latest.arrays.items()}
    with torch.no_grad():
        for name in weights.keys() & model.state_dict().keys():
            model.get_parameter(name).copy_(weights[name])
    # Read last, since the parent may still be running: its ledger is never behind its model.
    return _covering(parent.existing_ledger(), parent, latest.charges)


def _covering(ledger: Ledger, folder: RunFolder, charges: int) -> Ledger:
    """Return the folder's ledger, unless it lists less than the run is known to have released."""
    if len(ledger) < charges:
        raise InputError(
            f"{folder.ledger} lists {len(ledger)} releases, but the run has made at least "
            f"{charges}. Restore the ledger from a copy."
        )
    return ledger
