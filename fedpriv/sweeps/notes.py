"""What a reader must know about a comparison as a whole."""

import math
from collections.abc import Sequence

from fedpriv.accounting.accountants import is_private
from fedpriv.accounting.caveats import find_caveats, is_void
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.total import Total
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series


def sweep_notes(series: Sequence[Series], how_tuned: Sequence[str]) -> list[str]:
    """Say what the runs' ε do not add up to, and how their settings were chosen."""
    runs = [run for one in series for run in one.runs.values()]
    alone = "Each ε is one run's alone, and the runs share their users. "
    if any(one.epsilon == math.inf for one in series):
        alone += "Some have no noise, so this comparison as a whole is not private."
    elif not all(is_private(one.epsilon) for one in series):
        alone += "Some have too little noise, so this comparison as a whole is not private."
    elif any(is_void(run.privacy["caveats"]) for run in runs):
        alone += "Test users also trained, so this comparison as a whole is not private."
    else:
        alone += "Publishing all of them costs more."
    if any("public" in run.manifest.caveats for run in runs):
        alone += " Whoever is public in one run is not protected by any."
    if "held_out" in find_caveats([charge for run in runs for charge in run.ledger]):
        alone += " Whoever one run holds out is not protected by any."
    if runs[0].settings.running.seed is not None:
        alone += " They are seeded, so no ε holds against someone who knows the seed."
    alone += _shared_total(runs)
    notes = [alone, *how_tuned]
    if diverged := sum(not run.summary for run in runs):
        notes.append(f"{diverged} of the runs diverged, and were stopped without a final score.")
    if short := sum(run.rounds < run.settings.training.rounds for run in runs if run.summary):
        notes.append(f"{short} of the runs ended early, having paid for rounds that were cut off.")
    return notes


def _shared_total(runs: Sequence[StoredRun]) -> str:
    path, *others = {run.settings.privacy.ledger for run in runs}
    if others:
        return " No one ledger holds all of them."
    if path is None:
        return ""
    total = Total.of(Ledger(path), runs[-1].guarantee.delta, runs[-1].settings.privacy.accountant)
    stands = f" The shared ledger, with all of them and any tuning, stands at {total.guarantee}."
    return " ".join([stands, *total.notes, total.describe_cap()])
