"""Epsilon after every round, at a cost that does not grow with the run."""

from fedpriv.accounting.accountants import Costs, Guarantee, account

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
