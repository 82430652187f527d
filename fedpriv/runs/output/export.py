"""A run's model as a folder that needs no fedpriv, with a description of its privacy."""

from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.runs.output.disclosures import disclosures, privacy_facts
from fedpriv.runs.store.documents import write_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.tasks.registry import family_of

FORMAT, VERSION = "fedpriv-export", 1


def export_model(run: RunFolder, out: Path) -> dict[str, int]:
    """Write the model, its tokeniser and its description, and return each file's size."""
    manifest = run.read_manifest()
    if manifest.pretraining:
        raise InputError(f"{run.path} has no privacy to state; export a run that started from it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds files. Choose another `out`.")
    model = family_of(manifest).load_model(run)
    privacy = describe_privacy(run, manifest)
    description = {"format": FORMAT, "version": VERSION, **model.export(out), "privacy": privacy}
    write_json(out / "model.json", description)
    return {path.name: path.stat().st_size for path in sorted(out.iterdir())}


def describe_privacy(run: RunFolder, manifest: Manifest) -> dict[str, Any]:
    """Return what an export says about the privacy of a run that has a model."""
    ledger = run.existing_ledger(run.known_charges())
    spent = ledger.guarantee(manifest.constants.delta, manifest.run_settings.privacy.accountant)
    notes = disclosures(manifest, ledger, run, spent.epsilon, evaluated=True)
    scoring = family_of(manifest).scoring_notes(manifest.run_settings)
    return {**privacy_facts(manifest, ledger, run, spent), "notes": [*scoring, *notes]}
