"""What a run records with each of its charges, so that it follows them into other ledgers."""

from dataclasses import replace

from fedpriv.accounting.caveats import MASKED
from fedpriv.accounting.charge import Charge, Scope
from fedpriv.accounting.ledger import Ledger
from fedpriv.runs.config.algorithm import client_functions
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest


def scope_of(manifest: Manifest, *, diagnostics: bool) -> Scope:
    """Return whom a run leaves unprotected, what it counted, and its other caveats."""
    caveats = {code.replace("-", "_") for code in manifest.caveats}
    if diagnostics:
        caveats.add("diagnostics")
    if client_functions(manifest.run_settings.training):
        caveats.add("hooks")
    if manifest.is_masked:  # unlike the manifest's caveats, no later run inherits this
        caveats.add(MASKED)
    scope = Scope(
        test_data=manifest.test_digest,
        counted=tuple(manifest.counted),
        caveats=tuple(sorted(caveats)),
    )
    if manifest.on_devices:  # every enrolled user trains
        return scope
    shares = manifest.effective_settings
    held_out = round(shares.get("held_out", 0.0) + shares.get("validation", 0.0), 12)
    return replace(scope, held_out=held_out, public_users=shares.get("public_users", 0.0))


def stored_scope(manifest: Manifest, folder: RunFolder | None) -> Scope:
    """Return the scope of a run as its files show it."""
    return scope_of(manifest, diagnostics=folder is not None and folder.diagnostics.exists())


def scoped_charges(manifest: Manifest, folder: RunFolder | None, ledger: Ledger) -> list[Charge]:
    """Return a run's charges. Where its own were written without a scope, run.json supplies it."""
    scope = stored_scope(manifest, folder)
    return [
        replace(charge, scope=scope)
        if charge.scope is None and charge.run == manifest.id
        else charge
        for charge in ledger
    ]


def charges_to_import(folder: RunFolder, at_least: int) -> list[Charge]:
    """Return the charges of another run, which has made at least so many."""
    return scoped_charges(folder.read_manifest(), folder, folder.existing_ledger(at_least))
