"""Warnings for a run that is about to weaken a guarantee for good."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fedpriv.accounting.caveats import find_caveats
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError, warn
from fedpriv.runs.output.disclosures import FILE_NAMES
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.store.scope import scope_of
from fedpriv.runs.tasks.classification.sources import has_test_data

_UNCHECKED_PUBLIC_DATA = (
    "Earlier runs on the shared ledger cannot be checked against `public_data`. Its ε, and any "
    "cap, will not hold for anyone who trained in them and is in the public data."
)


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
        warn(_UNCHECKED_PUBLIC_DATA)
    scope = scope_of(run.manifest, diagnostics=running.diagnostics)
    if run.manifest.uses("test_data") and has_test_data(settings):
        # They have not been read yet. Reading them gives a warning of its own if they differ.
        scope = replace(scope, test_data=next((c.scope.test_data for c in others if c.scope), None))
    after = find_caveats(others, scope)
    losses = {
        "held_out": "This run holds out, or treats as public, other users than earlier ones did",
        "diagnostics": "This run writes exact `diagnostics`",
    }
    causes = [losses[code] for code in losses if code in after.keys() - shared.caveats().keys()]
    if running.seed is not None and not run.manifest.on_devices:
        causes.append("This run has a `seed`, so its noise can be reproduced")
    if settings.benchmark.allow_test_overlap:
        causes.append("This run may score on users who train (`allow_test_overlap`)")
    if settings.benchmark.partition is not None and "partition" not in shared.caveats():
        causes.append("This run's users are made up by a `partition`")
    for cause in causes:
        warn(f"{cause}. The shared ledger's ε, and any cap, will no longer hold for every user.")


def protect_shared_ledger(pretraining: RunStore, path: str, private_data: Collection[str]) -> None:
    """Keep a pretraining from exposing the users of a shared ledger, where no charge would show it.

    `private_data` are the data of the configuration that names the ledger.
    """
    if not Path(path).is_file() or len(shared := Ledger(path)) == 0:
        return
    settings = pretraining.settings
    if settings.public.names_public:
        after = find_caveats(list(shared), scope_of(pretraining.manifest, diagnostics=False))
        if after.get("held_out") != shared.caveats().get("held_out"):
            raise InputError(
                f"The runs in {path} have other shares for `public_users`, `held_out` or "
                "`validation`, so this could expose users whom they protect, and the ledger would "
                "not show it. Keep their shares, or use 'fedpriv simulate', which records that."
            )
        public_data = settings.public.public_data
    else:
        public_data = settings.reading.data
    if set(public_data) & set(private_data):
        raise InputError(
            f"These are the data whose users {path} protects, so pretraining on them would expose "
            "those users, and the ledger would not show it. Give public `data`."
        )
    if public_data:
        warn(_UNCHECKED_PUBLIC_DATA)
