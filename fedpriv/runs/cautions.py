"""Warnings for a run that is about to weaken a guarantee for good."""

from pathlib import Path

from fedpriv.accounting.caveats import find_caveats
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import warn
from fedpriv.runs.disclosures import FILE_NAMES
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.scope import scope_of


def warn_before_charging(run: OpenRun) -> None:
    """Say what this run will take from its shared ledger's guarantee, or show in its folder."""
    settings = run.settings
    if run.folder is not None and not run.manifest.on_devices and len(settings.data) > 1:
        suffixes = {Path(path).suffix for path in settings.data}
        if settings.format == "text" or ".txt" in suffixes:  # each file is then a user
            warn(FILE_NAMES)
    if settings.ledger is None:
        return
    shared = Ledger(settings.ledger)
    others = [charge for charge in shared if charge.run != run.manifest.id]
    if not others and shared.cap is None:
        return
    after = find_caveats(others, scope_of(run.manifest, diagnostics=settings.diagnostics))
    losses = {
        "held_out": "This run holds out, or treats as public, other users than earlier ones did",
        "diagnostics": "This run writes exact `diagnostics`",
    }
    causes = [losses[code] for code in losses if code in after.keys() - shared.caveats().keys()]
    if settings.seed is not None and not run.manifest.on_devices:
        causes.append("This run has a `seed`, so its noise can be reproduced")
    for cause in causes:
        warn(f"{cause}. The shared ledger's ε, and any cap, will no longer hold for every user.")
