"""What an analysis looks at: a run's model, on users who need no protection."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.privacy.release import Release
from fedpriv.runs.config.settings import TRANSIENT, Settings
from fedpriv.runs.output.disclosures import public_notes
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.first_state import first_state, new_model
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.public_ids import Keys, stored_keys
from fedpriv.runs.store.scope import scoped_charges, stored_scope
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.runs.tasks.registry import family_of
from fedpriv.training.task import Task

_EXACT = Release(
    kind="basis",
    sampling_rate=1.0,
    noise_multiplier=0.0,
    noise_std=0.0,
    clip_norm=0.0,
    clipping="none",
    estimator="exact",
    seeded=False,
)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model, the users to try it on, and what anything computed from both depends on."""

    folder: RunFolder
    manifest: Manifest
    settings: Settings  # the run's own, with this command's `workers` and the like
    model: nn.Module
    users: PublicUsers
    nonprivate: bool  # the users are private ones after all
    ledger: Ledger  # in memory
    public: Keys
    noise_std: float  # of the run's own rounds
    private_users: int | None  # how many a private run on the run's data would have
    notes: list[str]


def open_subject(
    folder: RunFolder,
    given: Mapping[str, Any],
    number: int | None,
    display: Display,
    *,
    nonprivate: bool,
) -> Subject:
    """Return a run's model after round `number`, by default its latest, on the `given` data."""
    manifest = folder.read_manifest()
    if manifest.resolved is None:
        raise InputError(f"{folder.path} has no model yet; continue the run first.")
    transient = {name: value for name, value in given.items() if name in TRANSIENT}
    settings = manifest.run_settings.changed(**transient)
    charged = folder.existing_ledger(folder.known_charges())
    rounds = [c.release for c in charged if c.run == manifest.id and c.release.kind == "round"]
    display.stage("Preparing the data")
    found = family_of(manifest).analysis_users(
        folder, settings, given, display.rows_read, nonprivate=nonprivate
    )
    if found.overlaps and not nonprivate and charged.epsilon(0.5, "moments") < math.inf:
        raise InputError(
            "These data hold users whom the run protects, and an analysis has no noise. Give "
            "public `data`, or add `nonprivate` to void the guarantee for whatever uses the result."
        )
    nonprivate, ledger = nonprivate or found.overlaps, Ledger()
    if nonprivate and settings.privacy.ledger is not None:
        raise InputError(
            "This run shares a ledger, which cannot pay for an analysis of private users; give "
            "public data."
        )
    task = found.users.everyone()
    model = _model(folder, settings, task, number, ledger)
    scoped = scoped_charges(manifest, folder, charged)
    ledger.include(charge for charge in scoped if charge.release.kind == "vocabulary")
    public, caveats = stored_keys(folder, manifest.caveats), set(manifest.caveats)
    if nonprivate:
        ledger.charge(_EXACT, scope=stored_scope(manifest, folder))
        notes = ["NOT PRIVATE: these results come from private users' exact updates."]
    else:
        users = found.users if found.checked else replace(found.users, named=False)
        public, caveats = np.union1d(public, users.keys), caveats | users.caveats
        notes = list(public_notes(users.caveats))
    if number == 0 and not _alike(model, _model(folder, settings, task, number, Ledger())):
        notes.append(
            "The run began at random without a seed, so this is another start, and a basis found "
            "here suits no other run. Start the runs from one 'fedpriv pretrain' folder."
        )
    return Subject(
        folder=folder,
        manifest=replace(manifest, caveats=sorted(caveats)),
        settings=settings,
        model=model,
        users=found.users,
        nonprivate=nonprivate,
        ledger=ledger,
        public=public,
        noise_std=rounds[0].noise_std if rounds else 0.0,
        private_users=manifest.effective_settings["users"] or found.private_users,
        notes=notes,
    )


def _model(
    folder: RunFolder, settings: Settings, task: Task, number: int | None, ledger: Ledger
) -> nn.Module:
    """Build the model as a run would that starts from it, which takes on its charges."""
    origin: dict[str, Any] = {"init": str(folder.path), "init_round": number}
    if number == 0:
        has_phase = folder.public_phase.exists()
        origin = {"init": str(folder.public_phase), "init_round": None} if has_phase else {}
    model = new_model(task, settings.running.seed)
    first_state(settings.changed(**origin), model, ledger, folder)
    return model


def _alike(first: nn.Module, second: nn.Module) -> bool:
    return all(map(torch.equal, first.parameters(), second.parameters()))
