"""A pretraining run: by itself, or in a folder inside the private run that it prepares."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from fedpriv.durable import replace_file
from fedpriv.federation.state import ServerState
from fedpriv.federation.workers.launch import Workers
from fedpriv.runs.engine.loop import run_rounds
from fedpriv.runs.engine.simulated import workers_for
from fedpriv.runs.output.disclosures import public_notes
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.earlier_runs import check_earlier_runs
from fedpriv.runs.public.generation import generate_text
from fedpriv.runs.public.rounds import PublicRounds
from fedpriv.runs.store.first_state import starting_point
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.generated import read_batches
from fedpriv.runs.store.model_file import load_model
from fedpriv.runs.store.public_ids import Keys, known_public, require_apart, store_keys
from fedpriv.runs.store.run_store import FolderStore, RunStore, Status
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.runs.tasks.registry import family_of, summary_scores


def pretrain(run: RunStore) -> dict[str, Any]:
    """Train on public data alone, and return the summary."""
    with ExitStack() as stack:
        display = stack.enter_context(Display(run.settings.running.quiet))
        if run.settings.teacher.teacher is not None and run.folder is not None:
            generate_text(run.settings, run.folder, display)
        workers = stack.enter_context(workers_for(run.settings.running))
        ledger = run.ledger
        display.stage("Preparing the data")
        data = family_of(run.manifest).open_data(run, Inputs(), display.rows_read)
        public = data.public_users()
        keys, caveats = known_public(run)
        keys = np.union1d(keys, public.keys)
        require_apart(data.private_keys, keys)
        model, state = starting_point(run, public.everyone())
        caveats |= public.caveats | check_earlier_runs(run, [ledger], data, keys)
        run.record(caveats=sorted(caveats))
        run.keep_new_paths()
        display.stage("Connecting")
        return _complete(
            run, PublicRounds(run, public, model, workers), model, state, keys, display
        )


def restore_public_phase(run: RunStore, model: nn.Module) -> None:
    """Give the model the frozen weights that an interrupted public phase began with."""
    if run.folder is not None and (phase := RunFolder(run.folder.public_phase)).model.exists():
        load_model(phase.model, model)


def run_public_phase(
    run: RunStore,
    public: PublicUsers,
    keys: Keys,
    model: nn.Module,
    state: ServerState,
    workers: Workers,
    display: Display,
) -> ServerState:
    """Pretrain the model, and return the private run's first state, with a new optimiser."""
    phase, state = _phase_store(run), replace(state, optimizer={})
    rounds = PublicRounds(phase, public, model, workers)
    if phase.status is Status.NEW:
        if run.folder is not None and phase.folder is not None:
            phase.folder.path.mkdir(exist_ok=True)
            if run.folder.vocabulary.exists():
                replace_file(phase.folder.vocabulary, run.folder.vocabulary.read_bytes())
        phase.ledger.include(run.ledger)
    else:
        phase.resume(model)
        run.ledger.include(phase.ledger)
    summary = _complete(phase, rounds, model, state, keys, display)
    run.record(initial_metrics=summary["metrics"])
    return replace(state, arrays=phase.checkpoint.arrays)


def _phase_store(run: RunStore) -> RunStore:
    """Return the pretraining inside a private run. It makes no charge, so it shares no ledger."""
    settings = run.settings.changed(ledger=None)
    manifest = replace(run.manifest, pretraining=True, on_devices=False, id=uuid.uuid4().hex)
    if run.folder is None:
        return RunStore(settings, manifest)
    folder = RunFolder(run.folder.public_phase)
    if folder.manifest.exists():
        manifest = replace(folder.read_manifest(), caveats=run.manifest.caveats)
    return FolderStore(settings, manifest, folder)


def _complete(
    run: RunStore,
    rounds: PublicRounds,
    model: nn.Module,
    first: ServerState,
    keys: Keys,
    display: Display,
) -> dict[str, Any]:
    """Run the rounds that are left, from `first` if the run is new, and return its summary."""
    store_keys(run.folder, run.manifest.caveats, keys)
    if run.status is Status.NEW:
        run.start(model, first, resolved={})
    display.say(
        f"{rounds.users:,} public users or passages, {rounds.cohorts.size:,} a round, "
        f"{rounds.cohorts.backend} backend"
    )
    display.begin(run.checkpoint.round, rounds.last_round)
    for step in run_rounds(run, rounds, model):
        display.round_done(step.state.round, None, step.scores)
    scores = rounds.evaluate(model)
    batches = [] if run.folder is None else read_batches(run.folder.generated)
    summary = {
        **run.identity(model).facts(),
        "teacher": run.settings.teacher.teacher,
        "generated_words": sum(batch.words for batch in batches) if batches else None,
        "public_users": rounds.users,
        "users_per_round": rounds.cohorts.size,
        "rounds": run.checkpoint.round,
        "plateau": rounds.at_plateau(run.history),
        "parameters": run.checkpoint.coordinates,
        "imported_releases": len(run.ledger),
        **summary_scores(scores),
        "metrics": scores,
        "backend": rounds.cohorts.backend,
        "out": None if run.folder is None else str(run.folder.path),
        "notes": _notes(run),
    }
    run.finish(model, summary, partial(_plot, run.history))
    return summary


def _notes(run: RunStore) -> list[str]:
    notes = list(public_notes(run.manifest.caveats, run.manifest.distillations))
    if run.settings.teacher.teacher is not None:
        notes.insert(0, "The scores are on generated text; people's text will score differently.")
    if run.settings.public.names_public:
        notes.append("The private data's held-out users were scored on, and are not protected.")
    if len(run.ledger):
        notes.append(
            f"The model builds on {len(run.ledger)} earlier releases; a run that starts from it "
            "takes them on."
        )
    return notes


def _plot(history: Sequence[Mapping[str, Any]]) -> bytes:
    from fedpriv.runs.output.plot import plot_pretraining  # matplotlib is slow to load

    return plot_pretraining(history)
