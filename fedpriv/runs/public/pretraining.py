"""A pretraining run: by itself, or in a folder inside the private run that it prepares."""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.durable import replace_file
from fedpriv.federation.workers.launch import Workers
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.output.disclosures import public_notes
from fedpriv.runs.output.progress import Display
from fedpriv.runs.output.summary import TEXT_SCORES
from fedpriv.runs.public.earlier_runs import check_earlier_runs
from fedpriv.runs.public.rounds import PublicRounds
from fedpriv.runs.store.checkpoint import load_model, save_model
from fedpriv.runs.store.folder import RunFolder, to_json
from fedpriv.runs.store.public_ids import Keys, known_public, require_apart, store_keys
from fedpriv.runs.store.restore import State, load_state, open_ledger, resume_state, start_run
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.runs.tasks.text.data import open_sides


def pretrain(run: OpenRun) -> dict[str, Any]:
    """Train on public data alone, and return the summary."""
    settings = run.settings
    workers = Workers(settings.workers, settings.device, settings.ray_address)
    with Display(settings.quiet) as display, workers:
        ledger = open_ledger(run)
        sides = open_sides(run, None, settings.data, ledger, display)
        public = sides.require_public()
        keys, caveats = known_public(run)
        keys = np.union1d(keys, public.keys)
        require_apart(sides.private_keys, keys)
        state = load_state(run, public.everyone(), ledger)
        caveats |= public.caveats | check_earlier_runs(run, [ledger], sides.encoder, keys)
        run.manifest.caveats = sorted(caveats)
        run.store_new_paths()
        display.stage("Connecting")
        rounds = PublicRounds(run, public, state.model, workers)
        return _complete(run, rounds, state, keys, display)


def restore_public_phase(run: OpenRun, model: nn.Module) -> None:
    """Give the model the frozen weights that an interrupted public phase began with."""
    if run.folder is not None and (phase := RunFolder(run.folder.public_phase)).model.exists():
        load_model(phase.model, model)


def run_public_phase(
    run: OpenRun, public: PublicUsers, keys: Keys, state: State, workers: Workers, display: Display
) -> None:
    """Pretrain the model that `state` starts from. The optimiser then starts anew."""
    folder = None if run.folder is None else RunFolder(run.folder.public_phase)
    manifest = replace(run.manifest, pretraining=True, on_devices=False, id=uuid.uuid4().hex)
    if folder is not None and folder.manifest.exists():
        manifest = replace(folder.read_manifest(), caveats=run.manifest.caveats)
    phase = OpenRun(run.settings, manifest, folder)
    rounds = PublicRounds(phase, public, state.model, workers)
    if phase.started is not None:
        own = resume_state(phase.started, state.model, phase.started.existing_ledger())
        state.ledger.include(own.ledger)
    else:
        if run.folder is not None and folder is not None:
            folder.path.mkdir(exist_ok=True)
            if run.folder.vocabulary.exists():
                replace_file(folder.vocabulary, run.folder.vocabulary.read_bytes())
        ledger = Ledger(None if folder is None else folder.ledger)
        ledger.include(state.ledger)
        own = State(state.model, ledger, replace(state.checkpoint, optimizer={}), [])
    summary = _complete(phase, rounds, own, keys, display)
    run.manifest.initial_metrics = summary["metrics"]
    state.checkpoint = replace(state.checkpoint, arrays=own.checkpoint.arrays, optimizer={})


def _complete(
    run: OpenRun, rounds: PublicRounds, state: State, keys: Keys, display: Display
) -> dict[str, Any]:
    store_keys(run.folder, run.manifest.caveats, keys)
    if run.started is None:
        start_run(run, state, {})
    display.say(
        f"{rounds.users:,} public users or passages, {rounds.cohorts.size:,} a round, "
        f"{rounds.cohorts.backend} backend"
    )
    rounds.advance(state, display)
    scores = rounds.scores(state.model)
    summary = {
        "public_users": rounds.users,
        "users_per_round": rounds.cohorts.size,
        "rounds": state.checkpoint.round,
        "plateau": rounds.at_plateau(state.history),
        "parameters": sum(array.size for array in state.checkpoint.arrays.values()),
        "imported_releases": len(state.ledger),
        **{name: scores.get(name) for name in TEXT_SCORES},
        "metrics": scores,
        "backend": rounds.cohorts.backend,
        "out": None if run.folder is None else str(run.folder.path),
        "notes": _notes(run, state),
    }
    if run.folder is not None:
        _store(run.folder, state, summary)
    return summary


def _notes(run: OpenRun, state: State) -> list[str]:
    notes = list(public_notes(run.manifest.caveats))
    if run.settings.names_public:
        notes.append("The private data's held-out users were scored on, and are not protected.")
    if len(state.ledger):
        notes.append(
            f"The model builds on {len(state.ledger)} earlier releases; a run that starts from it "
            "takes them on."
        )
    return notes


def _store(folder: RunFolder, state: State, summary: Mapping[str, Any]) -> None:
    from fedpriv.runs.output.plot import plot_pretraining

    save_model(folder.model, state.model)
    replace_file(folder.summary, to_json(summary, indent=2).encode() + b"\n")
    replace_file(folder.plot, plot_pretraining(state.history))
