"""Checking the runs that a comparison has yet to make against their data and their ledger.

Otherwise a late refusal would strand the runs before it, and the trials could use up a cap.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.privacy.release import Costs
from fedpriv.reports.word_pairs import SCORES_FILE
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.train import planned_costs
from fedpriv.sweeps import tuning
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.plan import Cell, ComparisonPlan, Values
from fedpriv.sweeps.runner import Runner
from fedpriv.sweeps.word_pair_plan import table_budget, table_cost, table_noise


@dataclass(frozen=True)
class Pending:
    """So many runs, trials or tables with the same settings, none of which has begun."""

    cell: Cell
    given: Values
    count: int
    costs: Costs  # of each


@dataclass(frozen=True)
class Workload:
    """All that a comparison has yet to begin."""

    runs: list[Pending]
    trials: list[Pending]
    tables: list[Pending]


def check_plan(plan: ComparisonPlan, folder: SweepFolder, runner: Runner) -> Workload:
    """Return what is left to do, refusing a run that would fail, or that a cap would cut short."""
    trials = _trials(plan, folder, runner)
    runs: list[Pending] = []
    tables: dict[Guarantee, Pending] = {}
    for cell, planned in plan.runs_by_cell():
        given = cell.given | (tuning.reserve(cell) if trials else {})
        try:
            costs, budget, users = _tried(given, plan, runner)
        except InputError as error:
            if not (runs or trials):
                raise
            raise InputError(f"For {cell.label}: {error}") from None
        places = [folder.run_folder("runs", run.number, run.label) for run in planned]
        if users is not None:
            _require_same_users(places, users)
        runs.append(Pending(cell, given, sum(not p.manifest.exists() for p in places), costs))
        if budget is not None and budget not in tables:
            missing = sum(not (folder.word_pair_folder(p) / SCORES_FILE).exists() for p in places)
            tables[budget] = Pending(cell, given, missing, table_cost(table_noise(budget)))
    everything = [*trials, *runs, *tables.values()]
    for path in {one.given["ledger"] for one in everything if "ledger" in one.given}:
        sharing = [one for one in everything if one.given.get("ledger") == path]
        _require_room(Path(path), sharing, has_tables=bool(tables))
    return Workload(runs, trials, list(tables.values()))


def _trials(plan: ComparisonPlan, folder: SweepFolder, runner: Runner) -> list[Pending]:
    each, trials = tuning.trial_count(plan), []
    try:
        for place, cell in enumerate(tuning.tuning_cells(plan) if each else []):
            given = cell.given | tuning.reserve(cell)
            numbers = range(place * each + 1, (place + 1) * each + 1)
            begun = sum(folder.run_folder("tuning", n, "").manifest.exists() for n in numbers)
            trials.append(Pending(cell, given, each - begun, _tried(given, plan, runner)[0]))
    except InputError:
        if plan.trials is not None:
            raise
        return []  # tuning that nobody asked for is left out
    return trials


def _tried(
    given: Values, plan: ComparisonPlan, runner: Runner
) -> tuple[Costs, Guarantee | None, int | None]:
    """Return what a run's rounds would be charged, a table's budget beside it, and its users."""
    # Even a dry run would have to pay for private words. A table's budget does not depend on them.
    has_private_words = given.get("vocabulary") == "private"
    if has_private_words and not (plan.word_pairs and {"ledger", "epsilon"} <= given.keys()):
        return {}, None, None
    with runner.open_unrecorded(given) as run:
        costs, constants = planned_costs(run, runner.inputs_of(run), runner.display, runner.workers)
        spent = run.ledger.costs() + Counter(costs)
        budget = table_budget(run.settings, constants, spent) if plan.word_pairs else None
    return {} if has_private_words else costs, budget, constants.users


def _require_same_users(places: list[RunFolder], users: int) -> None:
    """Refuse to add to runs whose data have visibly changed, as resuming one would."""
    for place in (place for place in places if place.summary.exists()):
        if (before := place.read_manifest().constants.users) != users:
            raise InputError(
                f"This comparison began with {before:,} training users, and its data now have "
                f"{users:,}. Restore the data, or choose another `out`."
            )


def _require_room(path: Path, pending: list[Pending], *, has_tables: bool) -> None:
    first = pending[0].given
    cap = (first["ledger_cap"], first["delta"]) if {"ledger_cap", "delta"} <= set(first) else None
    # A refused plan must not create the ledger, whose cap could never change.
    ledger = Ledger(path if path.is_file() else None, cap=cap)
    costs = (Counter({step: n * one.count for step, n in one.costs.items()}) for one in pending)
    try:
        ledger.require_room(sum(costs, Counter()))
    except InputError as error:
        advice = (
            "That counts all of the comparison, so fewer `seeds`, `epsilons` or `trials` also help."
        )
        if has_tables:
            advice += " So does leaving out `word_pairs`, whose tables are counted too."
        raise InputError(f"{error} {advice}") from None
