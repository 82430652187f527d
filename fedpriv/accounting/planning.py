"""Solving for the one unknown among cohort size, noise, rounds and epsilon."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from fedpriv.accounting.accountants import (
    Guarantee,
    account,
    default_delta,
    is_private,
    require_delta,
)
from fedpriv.accounting.fitting import Aim, best_options
from fedpriv.accounting.two_servers import against_outsiders
from fedpriv.errors import InputError, require_count, require_number, warn
from fedpriv.privacy.mechanism import MOST_ROUNDS, Mechanism, RunSize
from fedpriv.privacy.registry import (
    WITH_HELPER,
    given_options,
    mechanism_named,
    require_helper_mechanism,
)
from fedpriv.privacy.release import ADD_OR_REMOVE, POISSON, Costs

_NOISE_STEP = 10_000  # noise multipliers are solved to four decimals
_NOISE_SLACK = 0.002  # and may leave this much of the budget unspent
_MOST_NOISE = 100_000


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A run's privacy settings, with the epsilon that they give."""

    users: int
    users_per_round: float
    noise_multiplier: float
    rounds: int
    epsilon: float
    delta: float
    accountant: str
    mechanism: str
    min_separation: int | None = None  # DP-FTRL's limits
    max_participations: int | None = None
    bands: int | None = None  # of banded noise
    private: bool = True  # false above ε = 100
    neighbours: str = ADD_OR_REMOVE
    at_limit: bool = False  # the solved value is the boldest that is searched, and leaves budget
    helper: bool = False  # two servers each add the noise, and `epsilon` holds against either
    outsiders_epsilon: float | None = None  # with a helper, against anyone but the two servers

    @property
    def size(self) -> RunSize:
        """Its users, cohort and rounds."""
        return RunSize(self.users, self.users_per_round, self.rounds)

    def fitted_mechanism(self) -> Mechanism:
        """Return the mechanism that such a run would have."""
        own = {
            name: getattr(self, name) for name in ("min_separation", "max_participations", "bands")
        }
        options = given_options(self.mechanism, own)
        return mechanism_named(self.mechanism).for_run(self.size, options)


def plan(
    *,
    users: int,
    users_per_round: float | None = None,
    noise_multiplier: float | None = None,
    rounds: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    accountant: str = "auto",
    mechanism: str | None = None,
    min_separation: int | None = None,
    max_participations: int | None = None,
    bands: int | None = None,
    helper: bool = False,
) -> Plan:
    """Given three of `users_per_round`, `noise_multiplier`, `rounds` and `epsilon`, find the last.

    The answer is the largest cohort, the least noise or the most rounds that stay within
    `epsilon`. The plan's own `epsilon` is what those settings spend, so it is never above the
    target. `delta` defaults to min(users ** -1.1, 0.001). A run repeats a plan of banded noise
    if it gets the plan's `bands` along with its noise multiplier.

    `mechanism` defaults to "poisson", or with a `helper` to "ftrl". A helper adds as much noise
    again as the server, which leaves `epsilon` as it is.
    """
    mechanism = mechanism or (WITH_HELPER if helper else POISSON)
    if helper:
        require_helper_mechanism(mechanism)
    users, rounds = _whole(users), _whole(rounds)
    given = {
        "users_per_round": users_per_round,
        "noise_multiplier": noise_multiplier,
        "rounds": rounds,
        "epsilon": epsilon,
    }
    _check(users, given)
    kind = mechanism_named(mechanism)
    own = {
        "min_separation": min_separation,
        "max_participations": max_participations,
        "bands": bands,
    }
    options = given_options(mechanism, {name: _whole(value) for name, value in own.items()})
    delta = default_delta(users) if delta is None else delta
    cohort, noise, length = users_per_round or 0, noise_multiplier or 0.0, rounds or 0
    require_delta(delta)
    aim = Aim(delta=delta, noise_multiplier=noise_multiplier, epsilon=epsilon or math.inf)

    @cache
    def fit(size: RunSize) -> Mechanism:
        return kind.for_run(size, best_options(kind, size, options, aim))

    def costs(cohort: float, noise: float, length: int) -> Costs:
        size = RunSize(users, cohort, length)
        return fit(size).total_cost(size, noise)

    at_limit = False
    if epsilon is not None:
        budget = Guarantee(epsilon, delta, accountant)
        if noise_multiplier is None:
            noise = calibrate_noise({}, lambda z: costs(cohort, z, length), budget)
            at_limit = noise == 1 / _NOISE_STEP
        elif rounds is None:
            length = _boldest(lambda n: costs(cohort, noise, n), 1, kind.most_rounds, budget)
            at_limit = length == kind.most_rounds
        else:
            most = kind.largest_cohort(users, options)
            cohort = _boldest(lambda n: costs(n, noise, length), 1, most, budget)
            at_limit = cohort == most
    if epsilon is not None and noise_multiplier is not None:
        # ε jumps where the best options change, so the search may have stopped with budget left.
        chosen = best_options(kind, RunSize(users, cohort, length), options, aim)
        if chosen != options:
            fixed: dict[str, Any] = {"delta": delta, "accountant": accountant, **given, **chosen}
            return plan(users=users, mechanism=mechanism, helper=helper, **fixed)
    guarantee = account(costs(cohort, noise, length), delta, accountant)
    outsiders = None
    if helper:
        both = against_outsiders(costs(cohort, noise, length))
        outsiders = account(both, delta, accountant).epsilon
    fitted = fit_mechanism(kind, RunSize(users, cohort, length), options, aim)
    return Plan(
        users=users,
        users_per_round=int(cohort) if cohort == int(cohort) else cohort,
        noise_multiplier=noise,
        rounds=length,
        epsilon=guarantee.epsilon,
        delta=delta,
        accountant=guarantee.accountant,
        mechanism=mechanism,
        **{name: fitted.constants().get(name) for name in own},
        private=is_private(guarantee.epsilon),
        neighbours=kind.neighbours,
        at_limit=at_limit,
        helper=helper,
        outsiders_epsilon=outsiders,
    )


def fit_mechanism(
    kind: type[Mechanism], size: RunSize, options: Mapping[str, Any], aim: Aim
) -> Mechanism:
    """Return the mechanism for a run, with a warning if it leaves rounds short of users."""
    mechanism = kind.for_run(size, best_options(kind, size, options, aim))
    if (filled := mechanism.filled_share(size)) < 0.9:
        warn(
            f"The limits on taking part let the users fill only {filled:.0%} of the places in the "
            "cohorts, and every round is charged in full. Loosen the limits, or lower "
            "`users_per_round` or `rounds`."
        )
    return mechanism


def _whole(value: Any) -> Any:
    """Return a float such as 1e10 as the whole number that it is, and anything else unchanged."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def calibrate_noise(spent: Costs, cost: Callable[[float], Costs], budget: Guarantee) -> float:
    """Return a noise multiplier with which `spent` and its own `cost` just fit the budget."""
    before = account(spent, budget.delta, budget.accountant)
    if before.epsilon > 0.98 * budget.epsilon:
        raise InputError(
            f"`epsilon` {budget.epsilon:g} is out of reach: it is the total, and earlier or "
            f"scheduled releases take {before}. Raise `epsilon`, or give `noise_multiplier`."
        )

    def costs(steps: int) -> Costs:
        return Counter(spent) + Counter(cost(steps / _NOISE_STEP))

    return _boldest(costs, _MOST_NOISE * _NOISE_STEP, 1, budget, _NOISE_SLACK) / _NOISE_STEP


def _check(users: int, given: dict[str, float | None]) -> None:
    require_count("users", users)
    known = {name: value for name, value in given.items() if value is not None}
    if len(known) != len(given) - 1:
        raise InputError(
            "Give exactly three of `users_per_round`, `noise_multiplier`, `rounds` and `epsilon`; "
            f"the fourth is solved for. You gave {len(known)}. The command 'fedpriv plan' also "
            "takes `epsilon` alone, and then lists options."
        )
    limits = {"users_per_round": users, "noise_multiplier": _MOST_NOISE, "rounds": MOST_ROUNDS}
    for name, value in known.items():
        zero = name in ("noise_multiplier", "rounds") and "epsilon" not in known
        require_number(name, value, zero=zero, most=limits.get(name, 1e6))
    if "rounds" in known:
        require_count("rounds", known["rounds"], least=0)  # type: ignore[arg-type]


def _boldest(
    costs: Callable[[int], Costs],
    safest: int,
    boldest: int,
    budget: Guarantee,
    slack: float = 0.0,
) -> int:
    """Return the whole number nearest to `boldest` whose costs stays within the budget.

    Any number that leaves no more than the fraction `slack` of the budget will do.
    """

    def excess(accountant: str, rough: bool, slack: float, value: int) -> float:
        spent = account(costs(value), budget.delta, accountant, rough=rough).epsilon
        over = min(spent / budget.epsilon, 1e6) - 1
        return 0.0 if -slack <= over <= 0 else over

    # Each quicker bound tells the next where to look, and how far off that may be.
    stages = [(budget.accountant, False, slack, 0.2)]
    if budget.accountant in ("auto", "pld"):
        stages = [
            ("rdp", False, 0.05, 0.2),
            (budget.accountant, True, slack / 4, 0.1),
            (budget.accountant, False, slack, 0.001),
        ]
    value = min(_NOISE_STEP, max(safest, boldest))
    for accountant, rough, unspent, step in stages:
        value = _boundary(partial(excess, accountant, rough, unspent), value, safest, boldest, step)
    reached = account(costs(value), budget.delta, budget.accountant)
    if reached.epsilon > budget.epsilon:
        raise InputError(
            f"`epsilon` {budget.epsilon:g} is out of reach: the most cautious choice still gives "
            f"{reached}. Raise `epsilon` or `delta`, or make the other settings more private."
        )
    return value


def _boundary(
    excess: Callable[[int], float], start: int, safest: int, boldest: int, step: float
) -> int:
    """Return a zero of `excess` or its last negative value, or `safest` if there is neither."""
    from scipy.optimize import brentq

    fits = excess(start) <= 0
    goal, near, far = boldest if fits else safest, start, start
    while (excess(far) <= 0) == fits:
        if far == goal or excess(far) == 0:
            return far
        near, growth = far, 1 + step
        far = min(int(far * growth) + 1, goal) if goal > far else max(int(far / growth), goal)
        step = min(4 * step, 2)
    ends = {fits: near, not fits: far}  # the closest values seen that fit, and that do not

    def probe(point: float) -> float:
        value = round(point)
        if min(ends.values()) < value < max(ends.values()):
            ends[excess(value) <= 0] = value
        return excess(value)

    brentq(probe, near, far, xtol=0.5, disp=False)
    while abs(ends[True] - ends[False]) > 1 and excess(ends[True]) < 0:
        probe((ends[True] + ends[False]) // 2)
    return ends[True]
