"""Checking every run of a new comparison against its data and its ledger, before any is made.

Otherwise a late refusal would strand the runs before it, and the trials could use up a cap.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.privacy.release import Costs
from fedpriv.sweeps import tuning
from fedpriv.sweeps.plan import Cell, ComparisonPlan, Values

_NEED_FILES = ("ledger", "ledger_cap", "snapshot_every")


def check_plan(plan: ComparisonPlan, trials: int, costs: Callable[[Values], Costs]) -> None:
    """Refuse a plan with a run that `costs` refuses, or that a shared ledger's cap cuts short."""

    def repeated(cell: Cell, times: int, tuned: bool) -> tuple[Values, Costs]:
        given = cell.given | (tuning.reserve(cell) if tuned else {})
        if given.get("vocabulary") == "private":  # even a dry run would have to pay for it
            return given, {}
        once = costs({name: value for name, value in given.items() if name not in _NEED_FILES})
        return given, {cost: count * times for cost, count in once.items()}

    try:
        planned = [repeated(cell, trials, True) for cell in tuning.tuning_cells(plan) if trials]
    except InputError:
        if plan.trials is not None:
            raise
        planned = []  # tuning that nobody asked for is left out
    tuned = bool(planned)
    for cell in plan.cells():
        try:
            planned.append(repeated(cell, plan.seeds, tuned))
        except InputError as error:
            if not planned:
                raise
            raise InputError(f"For {cell.label}: {error}") from None
    for path in {given["ledger"] for given, _ in planned if "ledger" in given}:
        _require_room(Path(path), [one for one in planned if one[0].get("ledger") == path])


def _require_room(path: Path, planned: list[tuple[Values, Costs]]) -> None:
    first = planned[0][0]
    cap = (first["ledger_cap"], first["delta"]) if {"ledger_cap", "delta"} <= set(first) else None
    # A refused plan must not create the ledger, whose cap could never change.
    ledger = Ledger(path if path.is_file() else None, cap=cap)
    try:
        ledger.require_room(sum((Counter(costs) for _, costs in planned), Counter()))
    except InputError as error:
        raise InputError(
            f"{error} That counts all of the comparison, so fewer `seeds`, `epsilons` or `trials` "
            "also help."
        ) from None
