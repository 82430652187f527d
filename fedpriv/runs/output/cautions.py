"""Warnings for a run that is about to weaken a guarantee for good."""

from pathlib import Path

from fedpriv.accounting.caveats import find_caveats
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError, warn
from fedpriv.runs.output.disclosures import FILE_NAMES
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.store.scope import scope_of


def warn_before_charging(run: RunStore) -> None:
    """Say what this run will take from its shared ledger's guarantee, or show in its folder."""
    settings = run.settings
    data, running = settings.reading.data, settings.running
    if run.folder is not None and not run.manifest.on_devices and len(data) > 1:
        suffixes = {Path(path).suffix for path in data}
        if settings.reading.format == "text" or ".txt" in suffixes:  # each file is then a user
            warn(FILE_NAMES)
    if running.device == "cuda" and running.workers == 0:
        warn(
            "With `workers` 0, a user who breaks the GPU stops the run, which shows the round in "
            "which they were sampled. Leave out `workers` for private data."
        )
    if settings.privacy.ledger is None:
        return
    shared = Ledger(settings.privacy.ledger)
    others = [charge for charge in shared if charge.run != run.manifest.id]
    if not others and shared.cap is None:
        return
    if others and settings.public.public_data:
        warn(
            "Earlier runs on the shared ledger cannot be checked against `public_data`. Its ε, and "
            "any cap, will not hold for anyone who trained in them and is in the public data."
        )
    after = find_caveats(others, scope_of(run.manifest, diagnostics=running.diagnostics))
    losses = {
        "held_out": "This run holds out, or treats as public, other users than earlier ones did",
        "diagnostics": "This run writes exact `diagnostics`",
    }
    causes = [losses[code] for code in losses if code in after.keys() - shared.caveats().keys()]
    if running.seed is not None and not run.manifest.on_devices:
        causes.append("This run has a `seed`, so its noise can be reproduced")
    for cause in causes:
        warn(f"{cause}. The shared ledger's ε, and any cap, will no longer hold for every user.")


def require_same_protected_users(pretraining: RunStore, shared_ledger: str) -> None:
    """Refuse to expose users whom a shared ledger protects, since no charge would record that."""
    if not pretraining.settings.public.names_public or not Path(shared_ledger).is_file():
        return
    shared, scope = Ledger(shared_ledger), scope_of(pretraining.manifest, diagnostics=False)
    if "held_out" in find_caveats(list(shared), scope).keys() - shared.caveats().keys():
        raise InputError(
            f"The runs in {shared_ledger} have other shares for `public_users`, `held_out` or "
            "`validation`, so this could expose users whom they protect, and the ledger would not "
            "show it. Keep their shares, or use 'fedpriv simulate', which records the change."
        )
