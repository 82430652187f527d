"""How well the best possible attacker can tell whether one user's data were used."""

import math

from fedpriv.accounting.accountants import Guarantee, account
from fedpriv.privacy.release import Costs

FALSE_ALARMS = 0.01
_LOG_ODDS = (-14.0, 7.0)  # of δ, between which the tightest bound is looked for


def detection_rate(costs: Costs, spent: Guarantee) -> float:
    """Return an upper bound on the true-positive rate of any test with 1% false positives.

    Every (ε, δ) that holds gives such a bound (Kairouz, Oh and Viswanath 2015). The one that a run
    states has a tiny δ, and so is far from the best for this, which is searched for. Each δ that
    is tried gives a true bound, whether or not the search finds the least.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import expit

    def bound_at(log_odds: float) -> float:
        accountant = "auto" if spent.accountant == "pld" else spent.accountant
        return _bound(account(costs, float(expit(log_odds)), accountant, rough=True))

    best = minimize_scalar(bound_at, bounds=_LOG_ODDS, method="bounded", options={"xatol": 0.1})
    return min(float(best.fun), _bound(spent), 1.0)


def _bound(guarantee: Guarantee) -> float:
    """Return what one guarantee allows."""
    epsilon, delta = min(guarantee.epsilon, 700), guarantee.delta
    by_hits = math.exp(epsilon) * FALSE_ALARMS + delta
    by_misses = 1 - math.exp(-epsilon) * (1 - FALSE_ALARMS - delta)
    return min(by_hits, by_misses)


def format_rate(rate: float) -> str:
    """Show a rate as a percentage, rounded up so that the text is true too."""
    return f"{math.ceil(round(1000 * rate, 9)) / 10:g}%"
