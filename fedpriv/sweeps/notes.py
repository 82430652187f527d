"""What a reader must know about a comparison as a whole."""

import math
from collections.abc import Collection, Sequence

from fedpriv.accounting.accountants import is_private
from fedpriv.accounting.caveats import find_caveats, is_void
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.total import Total
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.sweeps import tuning
from fedpriv.sweeps.plan import ComparisonPlan

_TUNING_IS_EXTRA = "Tuning is not counted in any run's ε."


def sweep_notes(
    plan: ComparisonPlan,
    series: Sequence[Series],
    trials: int,
    varied: Collection[str],
    scored_on: Collection[str],
) -> list[str]:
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
    notes = [alone, f"{_how_tuned(plan, trials, varied, scored_on)} {_TUNING_IS_EXTRA}"]
    if short := sum(run.rounds < run.settings.training.rounds for run in runs):
        notes.append(f"{short} of the runs ended early, having paid for rounds that were cut off.")
    return notes


def trial_scoring(trial: StoredRun) -> str:
    """Say what a tuning run was scored on."""
    if trial.settings.holdout.score_on != "validation":
        return (
            "by the task's `evaluate`, the same that is reported, so the results are optimistic; "
            "a `validate` avoids that"
        )
    if trial.manifest.uses("validation"):
        return "on validation users, who neither train nor are reported on"
    return "by the task's `validate` alone; whoever that scores on is not protected"


def _shared_total(runs: Sequence[StoredRun]) -> str:
    path, *others = {run.settings.privacy.ledger for run in runs}
    if others:
        return " No one ledger holds all of them."
    if path is None:
        return ""
    total = Total.of(Ledger(path), runs[-1].guarantee.delta, runs[-1].settings.privacy.accountant)
    stands = f" The shared ledger, with all of them and any tuning, stands at {total.guarantee}."
    return " ".join([stands, *total.notes, total.describe_cap()])


def _how_tuned(
    plan: ComparisonPlan, trials: int, varied: Collection[str], scored_on: Collection[str]
) -> str:
    each = "variant" if plan.own_variants else "algorithm"
    preset = {} if trials else tuning.preset_values(plan, next(plan.cells())) or {}
    knobs = [knob for knob in tuning.KNOBS if knob in {*varied, *preset} - plan.shared.keys()]
    if not knobs:
        return f"Nothing was tuned here: each {each} has its given or default settings."
    effort = f"Each {each} has its own {', '.join(knobs)}, from"
    kinds = {cell.private for cell in plan.cells()}
    places = []
    if True in kinds:
        places.append("at the middle budget")
    if False in kinds:
        places.append("without noise")
    levels = " and as many ".join(places)
    if trials:
        scored = ", or ".join(sorted(scored_on)) or "in vain, since all of them diverged"
        return f"{effort} {trials} trials {levels}, scored {scored}."
    return (
        f"{effort} {tuning.TRIALS} trials {levels}, on this corpus's validation users. They "
        "were made beforehand with the default settings; --trials repeats them for others."
    )
