"""Choosing an accountant, and keeping each within the range where it can be trusted."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from functools import lru_cache

from fedpriv.errors import InputError, require_choice
from fedpriv.privacy.release import Costs

ACCOUNTANTS = ("auto", "moments", "rdp", "pld")
_PLD_GRID = 1e-4
_NO_NOISE = 1e-6  # below this multiplier epsilon passes 1e11, and the formulas overflow
_PLD_LEAST_NOISE = 0.3  # PLD's time and memory grow without bound past these two limits
_PLD_MOST_EPSILON = 100.0
MOST_PRIVATE_EPSILON = 100.0


@dataclass(frozen=True)
class Guarantee:
    """An (epsilon, delta) upper bound and the accountant that proved it."""

    epsilon: float
    delta: float
    accountant: str

    def __str__(self) -> str:
        epsilon, delta = format_epsilon(self.epsilon), format_delta(self.delta)
        verdict = "" if is_private(self.epsilon) else "; not private"
        return f"ε = {epsilon} at δ = {delta} ({self.accountant}{verdict})"


def is_private(epsilon: float) -> bool:
    """Say whether epsilon is small enough to promise anything. Above 100 a run is not private."""
    return epsilon <= MOST_PRIVATE_EPSILON


def format_epsilon(epsilon: float) -> str:
    """Show three decimals and at least three digits, rounded up so that the text is true too."""
    if math.isinf(epsilon):
        return "∞"
    if epsilon < 0.1:
        return _three_digits(epsilon)
    return f"{math.ceil(round(epsilon * 1000, 9)) / 1000:.3f}"


def format_delta(delta: float) -> str:
    """Show delta to three digits, rounded up likewise."""
    return _three_digits(delta)


def _three_digits(value: float) -> str:
    return f"{float(Context(3, ROUND_CEILING).create_decimal(f'{value:.12g}')):.3g}"


def default_delta(users: int) -> float:
    """Return the paper's users ** -1.1, but never more than 0.001."""
    return min(float(users**-1.1), 1e-3)


def require_delta(delta: float) -> None:
    """Refuse a delta outside (0, 1)."""
    if not 0 < delta < 1:
        raise InputError(f"`delta` is {delta!r}; give a number above 0 and below 1, such as 1e-6.")


def account(
    costs: Costs, delta: float, accountant: str = "auto", *, rough: bool = False
) -> Guarantee:
    """Return the guarantee of some costs; "auto" takes the tightest that is safe to compute.

    A `rough` bound is as true, a fraction of a percent looser, and up to a hundred times quicker.
    """
    require_delta(delta)
    require_choice("accountant", accountant, ACCOUNTANTS)
    gaussians: Counter[tuple[float, float]] = Counter()
    for (rate, noise, *extra), rounds in costs.items():
        if not (0 <= rate <= 1 and noise >= 0 and min([rounds, *extra]) >= 0 and len(extra) <= 1):
            raise InputError(f"No accountant knows a release that costs {(rate, noise, *extra)}.")
        if rate > 0:
            gaussians[rate, noise] += rounds
    unsampled = {step: rounds for step, rounds in gaussians.items() if step[0] == 1 and step[1] > 0}
    if len(unsampled) > 1:  # together they are exactly one Gaussian, however many there are
        gaussians.subtract(unsampled)
        precision = math.fsum(rounds / noise / noise for (_, noise), rounds in unsampled.items())
        if precision > 0:
            gaussians[1.0, precision**-0.5] += 1
    # Extra deltas add up, and come out of the delta that is asked for.
    left = delta - sum(rounds * sum(step[2:]) for step, rounds in costs.items())
    if left <= 0:
        return Guarantee(math.inf, delta, "rdp" if accountant == "auto" else accountant)
    grid = _PLD_GRID
    if rough:  # a round's privacy loss spreads over about q / z, which eight cells resolve
        spread = min((rate / max(noise, _NO_NOISE) for rate, noise in +gaussians), default=0)
        grid = min(max(spread / 8, _PLD_GRID), 1e-2)
    steps = tuple(sorted((+gaussians).items()))
    return replace(_account(steps, left, accountant, grid), delta=delta)


@lru_cache(maxsize=1024)
def _account(
    steps: tuple[tuple[tuple[float, float], int], ...], delta: float, accountant: str, grid: float
) -> Guarantee:
    # The accountants load here: SciPy and dp-accounting take over a second to import.
    from fedpriv.accounting.gaussian import gaussian_epsilon
    from fedpriv.accounting.moments import moments_epsilon
    from fedpriv.accounting.pld import pld_epsilon
    from fedpriv.accounting.rdp import rdp_epsilon

    costs = dict(steps)
    least_noise = min((noise for _, noise in costs), default=math.inf)
    if not costs or least_noise < _NO_NOISE:
        name = "rdp" if accountant == "auto" else accountant
        return Guarantee(math.inf if costs else 0.0, delta, name)
    if accountant == "moments":
        return Guarantee(moments_epsilon(costs, delta), delta, "moments")
    if accountant != "rdp" and all(rate == 1 for rate, _ in costs):
        # Unsampled, the loss distribution is itself Gaussian and needs no grid.
        mu = math.sqrt(sum(rounds / noise**2 for (_, noise), rounds in steps))
        return Guarantee(gaussian_epsilon(mu, delta), delta, "pld")

    renyi = Guarantee(rdp_epsilon(costs, delta), delta, "rdp")
    # PLD composes by FFT, whose rounding error grows with the rounds and must stay below delta.
    least_delta = max(1e-12, 1e-17 * sum(costs.values()))
    affordable = least_noise >= _PLD_LEAST_NOISE and renyi.epsilon <= _PLD_MOST_EPSILON
    if accountant == "rdp" or (accountant == "auto" and (delta < least_delta or not affordable)):
        return renyi
    if delta < least_delta or least_noise < 0.05 or renyi.epsilon > 1e5:
        raise InputError(
            f"The PLD accountant needs `delta` of at least {least_delta:g}, `noise_multiplier` of "
            "at least 0.05 and ε below 100,000 to be reliable; set `accountant` to auto or rdp."
        )
    coarsening = max(1, renyi.epsilon / 200, (_PLD_LEAST_NOISE / least_noise) ** 2)
    tight = Guarantee(pld_epsilon(costs, delta, grid * coarsening), delta, "pld")
    return tight if accountant == "pld" or tight.epsilon <= renyi.epsilon else renyi
