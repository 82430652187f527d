"""What a reader must know about a comparison as a whole."""

import math
from collections.abc import Sequence

from fedpriv.accounting.ledger import Ledger
from fedpriv.reports.series import Series
from fedpriv.sweeps import tuning
from fedpriv.sweeps.plan import Plan


def sweep_notes(plan: Plan, series: Sequence[Series], trials: int) -> list[str]:
    """Say what the runs' ε do not add up to, and how their settings were chosen."""
    alone = "Each ε is one run's alone, and the runs share their users. "
    if any(one.epsilon == math.inf for one in series):
        alone += "Some have no noise, so this comparison as a whole is not private."
    else:
        alone += "Publishing all of them costs more."
    if any("public" in one.first.manifest.caveats for one in series):
        alone += " Whoever is public in one run is not protected by any."
    last = series[-1].first
    if last.settings.ledger is not None:
        total = Ledger(last.settings.ledger).guarantee(
            last.guarantee.delta, last.settings.accountant
        )
        alone += f" The shared ledger, with all of them and any tuning, stands at {total}."
    return [alone, f"{_how_tuned(plan, series, trials)} Tuning is not counted in any run's ε."]


def _how_tuned(plan: Plan, series: Sequence[Series], trials: int) -> str:
    each = "variant" if plan.own_variants else "algorithm"
    effort = f"Each {each} has its own learning rates and clip norm, from"
    kinds = {cell.private for cell in plan.cells()}
    places = ["at the middle budget"] * (True in kinds) + ["without noise"] * (False in kinds)
    levels = " and as many ".join(places)
    if trials:
        scored = (
            "by the task's own evaluation, the same that is reported"
            if series[0].first.own_task
            else "on validation users, who neither train nor are reported on"
        )
        return f"{effort} {trials} trials {levels}, scored {scored}."
    if tuning.preset_values(plan, next(plan.cells())) is not None:
        return (
            f"{effort} {tuning.TRIALS} trials {levels}, on this corpus's validation users. They "
            "were made beforehand with the default settings; --trials repeats them for others."
        )
    return f"Nothing was tuned here: each {each} has its given or default settings."
