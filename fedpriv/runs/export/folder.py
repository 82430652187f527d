"""A run's model as a folder that needs no fedpriv, with its privacy and where it came from."""

import textwrap
from pathlib import Path
from typing import Any

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.output.disclosures import disclosures, privacy_facts
from fedpriv.runs.store.documents import write_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.identity import changed_model, file_sha256, read_identity
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.tasks.registry import family_of

FORMAT, VERSION = "fedpriv-export", 1


def export_model(run: RunFolder, out: Path, *, measure: bool = True) -> dict[str, Any]:
    """Write the model with all that goes with it, and return the content of its model.json."""
    manifest = run.read_manifest()
    if manifest.pretraining:
        raise InputError(f"{run.path} has no privacy to state; export a run that started from it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds files. Choose another `out`.")
    identity, family = read_identity(run, manifest), family_of(manifest)
    if identity.is_model_changed:
        raise changed_model(run, identity.model_sha256)
    model, privacy = family.load_model(run), _describe_privacy(run, manifest)
    exported = model.export(out)
    from fedpriv.runs.export.checks import scores_of, vectors_of  # they load torch

    if exported.examples:
        write_json(out / "test_vectors.json", vectors_of(exported))
    if notices := family.licence_notices(run):
        paragraphs = (textwrap.fill(notice, 88, break_on_hyphens=False) for notice in notices)
        replace_file(out / "NOTICE.txt", ("\n\n".join(paragraphs) + "\n").encode())
    written = sorted(path for path in out.iterdir() if path.is_file())
    description = {
        "format": FORMAT,
        "version": VERSION,
        "run": identity.facts(),
        **exported.description,
        "privacy": privacy,
        "scores": scores_of(exported, run, manifest, measure=measure),
        "sha256": {path.name: file_sha256(path) for path in written},
    }
    write_json(out / "model.json", description)
    return description


def _describe_privacy(run: RunFolder, manifest: Manifest) -> dict[str, Any]:
    ledger = run.existing_ledger(run.known_charges())
    spent = ledger.guarantee(manifest.constants.delta, manifest.run_settings.privacy.accountant)
    notes = disclosures(manifest, ledger, run, spent.epsilon, evaluated=True)
    scoring = family_of(manifest).scoring_notes(manifest.run_settings)
    return {**privacy_facts(manifest, ledger, run, spent), "notes": [*scoring, *notes]}
