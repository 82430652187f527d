"""The state that a new run starts from: a new model, the public start, or another run's."""

from dataclasses import replace

import torch
from torch import nn

from fedpriv.accounting.charge import Charge
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.federation.optimizers import BUILT_IN
from fedpriv.federation.state import ServerState
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.model_file import load_model, restore_model
from fedpriv.runs.store.public_start import public_start_file
from fedpriv.runs.store.run_store import RunStore, Status
from fedpriv.runs.store.scope import charges_to_import
from fedpriv.training.parameters import check_model, to_arrays
from fedpriv.training.task import Task


def new_model(task: Task, seed: int | None) -> nn.Module:
    """Build the task's model, and refuse one that cannot be trained privately."""
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return check_model(task.model())


def starting_point(run: RunStore, task: Task) -> tuple[nn.Module, ServerState]:
    """Return the model and the state that a run's next round starts from."""
    model = new_model(task, run.settings.running.seed)
    if run.status is Status.NEW:
        return model, first_state(run.settings, model, run.ledger, run.folder)
    run.resume(model)
    return model, run.checkpoint


def first_state(
    settings: Settings, model: nn.Module, ledger: Ledger, folder: RunFolder | None
) -> ServerState:
    """Return round 0. With `init`, the model gets that run's weights and the ledger its charges."""
    start = settings.start
    if start.init is not None and start.init_round is not None:
        return _fork(RunFolder(start.init), start.init_round, settings, model, ledger)
    if start.init is not None:
        ledger.include(_take_over(RunFolder(start.init), model))
    elif start.public_start:
        load_model(public_start_file(folder), model)
    return ServerState(arrays=to_arrays(model))


def _fork(
    parent: RunFolder, number: int, settings: Settings, model: nn.Module, ledger: Ledger
) -> ServerState:
    """Load a snapshot, take on all of its run's charges, and return it as round 0."""
    if not parent.snapshot(number).is_file():
        found = sorted(path.stem for path in parent.snapshots.glob("round-*.safetensors"))
        raise InputError(
            f"{parent.path} has no snapshot of round {number}; it has "
            f"{', '.join(found) or 'none'}. A run keeps them with `snapshot_every`."
        )
    snapshot = Checkpoint.load(parent.snapshot(number))
    restore_model(parent.model, snapshot.arrays, model)
    # The rounds after the snapshot were released too.
    ledger.include(charges_to_import(parent, max(snapshot.charges, parent.known_charges())))
    state, manifest = ServerState(arrays=snapshot.arrays), parent.read_manifest()
    optimizer = settings.training.server_optimizer
    # A function's stored state would bring the earlier run's learning rate along.
    is_same_optimizer = manifest.settings["server_optimizer"] == optimizer and optimizer in BUILT_IN
    if is_same_optimizer and not manifest.pretraining:  # whose steps had no noise
        state = replace(state, optimizer=snapshot.optimizer)
    if settings.privacy.clipping == "adaptive":
        state = replace(state, adapted_clip_norm=snapshot.adapted_clip_norm)
    return state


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
