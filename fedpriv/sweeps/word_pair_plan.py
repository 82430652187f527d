"""Whether a comparison has a word-pair table, at which budgets, and what that costs."""

import math
from collections import Counter

from fedpriv.accounting.accountants import Guarantee, account, is_private
from fedpriv.accounting.planning import calibrate_noise
from fedpriv.errors import InputError
from fedpriv.privacy.release import Costs
from fedpriv.privacy.word_pairs import PairCounter
from fedpriv.runs.config.constants import Constants
from fedpriv.runs.config.groups import ReadingSettings
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.opening import open_run
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.registry import family_of
from fedpriv.sweeps.plan import Cell, ComparisonPlan

# One table can stand beside several variants only if they agree on its users and its accounting.
_COMMON_SETTINGS = (
    ReadingSettings.names()
    | {"language", "min_tokens", "held_out", "validation", "public_users"}
    | {"score_on", "eval_tokens"}
    | {"users", "delta", "accountant", "ledger"}
)


def has_word_pairs(plan: ComparisonPlan) -> bool:
    """Decide whether a new comparison gets the table, refusing a request that cannot be met.

    Unless it was asked for, it takes nothing from a shared ledger.
    """
    if plan.word_pairs is False:
        return False
    runs = [_unstarted_run(cell) for cell in plan.cells()]
    obstacle = _obstacle(runs)
    if plan.word_pairs and obstacle:
        remedy = "Leave out `word_pairs`"
        if plan.earlier:
            remedy = "This comparison has such tables, so give the new variants another `out`"
        raise InputError(f"{obstacle}. {remedy}.")
    return plan.word_pairs or not (obstacle or runs[0].settings.privacy.ledger)


def _unstarted_run(cell: Cell) -> RunStore:
    """Return a run without a folder, which has taken over what it must from any `init`."""
    given = {name: value for name, value in cell.given.items() if name != "snapshot_every"}
    with open_run(given, own_task=cell.has_task_object) as run:
        return run


def _obstacle(runs: list[RunStore]) -> str | None:
    for family in (family_of(run.manifest) for run in runs):
        if not family.predicts_words:
            return (
                "A word-pair table is a baseline only for the LSTM that predicts whole words, and "
                f"this comparison trains {family.title}"
            )
    first, *others = (run.settings.flat(_COMMON_SETTINGS) for run in runs)
    for name, value in first.items():
        if any(other[name] != value for other in others):
            return f"No one word-pair table fits all of the variants, since they differ in `{name}`"
    if first["score_on"] != "validation" and not first["held_out"]:
        return "With `held_out` 0 there is nobody to score a word-pair table on"
    return None


def table_budget(settings: Settings, constants: Constants, spent: Costs) -> Guarantee | None:
    """Return the budget of the table that stands beside a run, or None if it gets none.

    That is the run's own budget, or else the ε that it has `spent`, if that promises anything.
    """
    delta, accountant = constants.delta, settings.privacy.accountant
    if settings.privacy.epsilon is not None:
        return Guarantee(settings.privacy.epsilon, delta, accountant)
    if constants.noise_multiplier == 0:
        return Guarantee(math.inf, delta, accountant)
    epsilon = account(spent, delta, accountant).epsilon
    return Guarantee(epsilon, delta, accountant) if epsilon > 0 and is_private(epsilon) else None


def table_noise(budget: Guarantee) -> float:
    """Return the noise multiplier at which one table fits the budget."""
    return 0.0 if budget.epsilon == math.inf else calibrate_noise({}, table_cost, budget)


def table_cost(noise_multiplier: float) -> Costs:
    """Return what one table is charged."""
    return Counter([PairCounter(noise_multiplier=noise_multiplier).release.cost])
