"""Epsilon after every round, at a cost that does not grow with the run."""

from collections import Counter

from fedpriv.accounting.accountants import Guarantee, account
from fedpriv.accounting.ledger import Ledger
from fedpriv.privacy.release import Costs

_EXACT_BITS = 7  # round counts are exact up to 128, and then at most 1.6% too high


def running_guarantee(spent: Costs, planned: Costs, delta: float, accountant: str) -> Guarantee:
    """Return a true bound for `spent`, which equals `account`'s once it reaches `planned`.

    Before that, PLD's bound may be slightly loose, since it reuses the bound of a few more rounds
    on a coarser grid. It never exceeds the bound of a plan that includes it.
    """
    if accountant in ("moments", "rdp") or spent == planned:
        return account(spent, delta, accountant)
    rounded = {step: _round_up(rounds) for step, rounds in spent.items()}
    bounds = [account(rounded, delta, accountant, rough=True)]
    if all(rounds <= planned.get(step, 0) for step, rounds in spent.items()):
        bounds.append(account(planned, delta, accountant))
    return min(bounds, key=lambda bound: bound.epsilon)


def _round_up(rounds: int) -> int:
    unit = 1 << max(rounds.bit_length() - _EXACT_BITS, 0)
    return -(-rounds // unit) * unit


class RunningTotal:
    """A ledger's ε from round to round."""

    def __init__(self, ledger: Ledger, delta: float, accountant: str) -> None:
        self._ledger, self._delta, self._accountant = ledger, delta, accountant
        self._planned: Costs = {}

    def expect(self, further: Costs) -> Guarantee:
        """Return what the ledger will show after these further costs. `so_far` then ends on it."""
        self._planned = self._ledger.costs() + Counter(further)
        return account(self._planned, self._delta, self._accountant)

    def so_far(self) -> Guarantee:
        """Return a bound on what the ledger has spent, quickly enough for every round."""
        return running_guarantee(self._ledger.costs(), self._planned, self._delta, self._accountant)
