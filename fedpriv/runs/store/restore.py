"""The state that a run starts its rounds from: new, taken from another run, or resumed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedpriv.accounting.charge import Charge
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.store.checkpoint import Checkpoint, load_model, save_model
from fedpriv.runs.store.folder import RunFolder, read_records, write_records
from fedpriv.runs.store.scope import charges_to_import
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
        ledger = run.started.existing_ledger()
    else:
        ledger = Ledger(run.folder.ledger if run.folder else None)
    if run.settings.ledger is not None:
        ledger.share_with(_shared_ledger(run.settings, ledger), run.manifest.id)
    return ledger


def _shared_ledger(settings: Settings, own: Ledger) -> Ledger:
    """Open the shared ledger that the settings name, unless it lacks any of the `own` charges."""
    path = Path(str(settings.ledger))
    if (owner := RunFolder(path.resolve().parent)).manifest.exists():
        raise InputError(f"`ledger` is inside the run {owner.path}; keep it outside of any.")
    if len(own) and not path.exists():
        raise InputError(
            f"{path} is missing, so the spent privacy is unknown; restore a copy. If it has "
            "moved, give its new path as `ledger`."
        )
    try:
        cap, delta = settings.ledger_cap, settings.delta
        shared = Ledger(path, cap=(cap, delta) if cap and delta else None)
    except OSError as error:
        raise InputError(
            f"Cannot keep a ledger in {path}: {error.strerror}. Give a file as `ledger`."
        ) from None
    if not shared.covers(own):
        raise InputError(f"{path} has lost some of this run's charges; restore a newer copy.")
    return shared


def load_state(run: OpenRun, task: Task, ledger: Ledger) -> State:
    """Return the run's state. For a new run, `start_run` then writes it."""
    with torch.random.fork_rng(devices=[], enabled=run.settings.seed is not None):
        if run.settings.seed is not None:
            torch.default_generator.manual_seed(run.settings.seed)
        model = check_model(task.model())
    if run.started is not None:
        state = resume_state(run.started, model, ledger)
        keep_snapshot(run, state.checkpoint)  # in case the run was killed just before it did
        return state
    if run.settings.init_round is not None:
        return State(model, ledger, _fork(run.settings, model, ledger), [])
    if run.settings.init is not None:
        ledger.include(_take_over(RunFolder(run.settings.init), model))
    start = Checkpoint(
        round=0, charges=len(ledger), arrays=to_arrays(model), optimizer={}, record=None
    )
    return State(model, ledger, start, [])


def start_run(run: OpenRun, state: State, resolved: dict[str, Any]) -> None:
    """Write what resuming needs, and then the constants that mark the run as started."""
    if run.folder is not None:
        save_model(run.folder.model, state.model)
        state.checkpoint.save(run.folder.checkpoint)
        write_records(run.folder.metrics, [])
    run.manifest.resolved = resolved
    if run.folder is not None:
        run.folder.write_manifest(run.manifest)


def keep_snapshot(run: OpenRun, checkpoint: Checkpoint) -> None:
    """Store the checkpoint for good, if its round is one that the settings name."""
    every = run.settings.snapshot_every
    if run.folder is not None and every and checkpoint.round and checkpoint.round % every == 0:
        run.folder.snapshots.mkdir(exist_ok=True)
        checkpoint.save(run.folder.snapshot(checkpoint.round))


def resume_state(folder: RunFolder, model: nn.Module, ledger: Ledger) -> State:
    """Return the state in a folder that has started."""
    checkpoint = Checkpoint.load(folder.checkpoint)
    # An older checkpoint may have been restored. The rounds logged after it were released too.
    later = max(folder.logged_rounds() - checkpoint.round, 0)
    folder.require_charges(ledger, checkpoint.charges + later)
    load_model(folder.model, model)  # for frozen weights and buffers, which no checkpoint has
    _restore(model, checkpoint)
    history = [line for line in read_records(folder.metrics) if line["round"] < checkpoint.round]
    if checkpoint.record is not None:
        history.append(checkpoint.record)
    write_records(folder.metrics, history)
    return State(model, ledger, checkpoint, history)


def _fork(settings: Settings, model: nn.Module, ledger: Ledger) -> Checkpoint:
    """Load a snapshot, take on all of its run's charges, and return it as round 0."""
    parent = RunFolder(str(settings.init))
    path = parent.snapshot(settings.init_round or 0)
    if not path.is_file():
        found = sorted(path.stem for path in parent.snapshots.glob("round-*.safetensors"))
        raise InputError(
            f"{parent.path} has no snapshot of round {settings.init_round}; it has "
            f"{', '.join(found) or 'none'}. A run keeps them with `snapshot_every`."
        )
    snapshot = Checkpoint.load(path)
    load_model(parent.model, model)
    _restore(model, snapshot)
    # The rounds after the snapshot were released too.
    released = max(snapshot.charges, parent.known_charges())
    ledger.include(charges_to_import(parent, released))
    manifest = parent.read_manifest()
    alike = manifest.settings["server_optimizer"] == settings.server_optimizer
    alike &= not manifest.pretraining  # whose steps had no noise
    return replace(
        snapshot,
        round=0,
        charges=len(ledger),
        record=None,
        optimizer=snapshot.optimizer if alike else {},
        adapted_clip_norm=snapshot.adapted_clip_norm if settings.clipping == "adaptive" else None,
    )


def _restore(model: nn.Module, checkpoint: Checkpoint) -> None:
    if Layout.of(to_arrays(model)) != Layout.of(checkpoint.arrays):
        raise InputError("The model's trainable parameters differ from this run's; use its task.")
    load_arrays(model, checkpoint.arrays)


def _take_over(parent: RunFolder, model: nn.Module) -> list[Charge]:
    """Load another run's latest model, and return the charges that paid for it."""
    load_model(parent.model, model)
    try:
        latest = Checkpoint.load(parent.checkpoint)
    except InputError:
        return charges_to_import(parent, parent.known_charges())
    weights = {name: torch.from_numpy(array) for name, array in latest.arrays.items()}
    with torch.no_grad():
        for name in weights.keys() & model.state_dict().keys():
            model.get_parameter(name).copy_(weights[name])
    # Read last, since the parent may still be running: its ledger is never behind its model.
    return charges_to_import(parent, latest.charges)
