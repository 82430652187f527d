"""Checking every run of a new comparison against its data and its ledger, before any is made.

Otherwise a late refusal would strand the runs before it, and the trials could use up a cap.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.privacy.release import Costs
from fedpriv.sweeps import tuning
from fedpriv.sweeps.plan import Cell, ComparisonPlan, Values
from fedpriv.sweeps.word_pair_plan import table_cost, table_noise

_NEED_FILES = ("ledger", "ledger_cap", "snapshot_every")


@dataclass(frozen=True)
class DryRun:
    """What a run's rounds would be charged, and the budget of a word-pair table beside it."""

    costs: Costs
    table_budget: Guarantee | None


def check_plan(plan: ComparisonPlan, trials: int, dry_run: Callable[[Values], DryRun]) -> None:
    """Refuse a plan with a run that `dry_run` refuses, or that a shared ledger's cap cuts short."""

    def tried(cell: Cell, tuned: bool) -> tuple[Values, DryRun]:
        given = cell.given | (tuning.reserve(cell) if tuned else {})
        fileless = {name: value for name, value in given.items() if name not in _NEED_FILES}
        if given.get("vocabulary") != "private":
            return given, dry_run(fileless)
        # Even a dry run would have to pay for the words. A table's budget does not depend on them.
        if not (plan.word_pairs and {"ledger", "epsilon"} <= given.keys()):
            return given, DryRun({}, None)
        fileless.pop("vocabulary_epsilon", None)
        return given, replace(dry_run(fileless | {"vocabulary": "public"}), costs={})

    try:
        searches = [tried(cell, True) for cell in tuning.tuning_cells(plan) if trials]
    except InputError:
        if plan.trials is not None:
            raise
        searches = []  # tuning that nobody asked for is left out
    planned = [(given, _times(run.costs, trials)) for given, run in searches]
    tables: dict[Guarantee, Values] = {}
    for cell in plan.cells():
        try:
            given, run = tried(cell, bool(searches))
        except InputError as error:
            if not planned:
                raise
            raise InputError(f"For {cell.label}: {error}") from None
        planned.append((given, _times(run.costs, plan.seeds)))
        if run.table_budget is not None:
            tables[run.table_budget] = given
    for budget, given in tables.items():
        planned.append((given, _times(table_cost(table_noise(budget)), plan.seeds)))
    for path in {given["ledger"] for given, _ in planned if "ledger" in given}:
        sharing = [one for one in planned if one[0].get("ledger") == path]
        _require_room(Path(path), sharing, has_tables=bool(tables))


def _times(costs: Costs, repeats: int) -> Costs:
    return {cost: count * repeats for cost, count in costs.items()}


def _require_room(path: Path, planned: list[tuple[Values, Costs]], *, has_tables: bool) -> None:
    first = planned[0][0]
    cap = (first["ledger_cap"], first["delta"]) if {"ledger_cap", "delta"} <= set(first) else None
    # A refused plan must not create the ledger, whose cap could never change.
    ledger = Ledger(path if path.is_file() else None, cap=cap)
    try:
        ledger.require_room(sum((Counter(costs) for _, costs in planned), Counter()))
    except InputError as error:
        advice = (
            "That counts all of the comparison, so fewer `seeds`, `epsilons` or `trials` also help."
        )
        if has_tables:
            advice += " So does leaving out `word_pairs`, whose tables are counted too."
        raise InputError(f"{error} {advice}") from None
