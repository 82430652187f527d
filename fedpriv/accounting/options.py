"""Sensible ways to train a population within a budget, across mechanisms."""

import math
from dataclasses import asdict, dataclass

from fedpriv.accounting.planning import Plan, plan
from fedpriv.errors import InputError, require_count, require_number
from fedpriv.privacy.mechanism import RunSize
from fedpriv.privacy.registry import MECHANISMS, WITH_HELPER

# Rules of thumb, which give the default run's 100 rounds of about 120 users at a thousand users,
# and about 5,000 a round, as phone keyboards have had, at two million.
_COHORTS_PER_ROOT = (1.0, 3.5)  # times the square root of the number of users
_ROUNDS_PER_CUBE_ROOT = 10.0
_MOST_ROUNDS = 5000
_FEWEST_USERS = 20
_BYTES_A_PARAMETER = 4
DEFAULT_PARAMETERS = 59_264  # of the default model
DEFAULT_ROUND_MINUTES = 5.0


@dataclass(frozen=True, kw_only=True)
class Fleet:
    """What is assumed of the devices and the model."""

    parameters: int = DEFAULT_PARAMETERS
    round_minutes: float = DEFAULT_ROUND_MINUTES
    dropout: float = 0.0

    def __post_init__(self) -> None:
        require_count("parameters", self.parameters)
        require_number("parameters", self.parameters, most=1e15)
        require_number("round_minutes", self.round_minutes, most=1e6)
        require_number("dropout", self.dropout, zero=True, most=0.95)


@dataclass(frozen=True, kw_only=True)
class Option(Plan):
    """A plan, with what it asks of the users and of the calendar."""

    known_cohorts_epsilon: float  # for replacing a user's updates by zeros
    # The typical noise on a parameter of the model, over the most that all updates can move it.
    noise_in_model: float
    turns_per_user: float  # on average, those that are dropped included
    bytes_per_user: int  # on average, down and up together
    days: float


def outlines(users: int, dropout: float) -> list[tuple[str, RunSize]]:
    """Return the mechanism and the size of each option, in their order.

    Dropped updates shrink each step, so rounds are added until as many arrive as without any.
    """
    require_count("users", users)
    require_number("users", users, most=1e12)
    if users < _FEWEST_USERS:
        raise InputError(
            f"{users} `users` are too few for any sensible option. Give `users_per_round` and "
            "`rounds` to plan such a run anyway."
        )
    rounds = min(_rounded(_ROUNDS_PER_CUBE_ROOT * users ** (1 / 3)), _MOST_ROUNDS)
    rounds = math.ceil(round(rounds / (1 - dropout), 6))
    cohorts = [_rounded(factor * math.sqrt(users)) for factor in _COHORTS_PER_ROOT]
    return [(name, RunSize(users, cohort, rounds)) for cohort in cohorts for name in MECHANISMS]


def _rounded(number: float) -> int:
    return round(float(f"{number:.2g}"))


def plan_options(
    users: int,
    epsilon: float,
    delta: float | None,
    accountant: str,
    fleet: Fleet,
    helper: bool = False,
) -> list[Option]:
    """Return a smaller and a larger cohort under each mechanism, each at the least noise.

    A `helper` joins the options whose mechanism allows one.
    """
    plans = (
        plan(
            users=users,
            users_per_round=size.users_per_round,
            rounds=size.rounds,
            epsilon=epsilon,
            delta=delta,
            accountant=accountant,
            mechanism=mechanism,
            helper=helper and mechanism == WITH_HELPER,
        )
        for mechanism, size in outlines(users, fleet.dropout)
    )
    return [as_option(one, fleet) for one in plans]


def as_option(found: Plan, fleet: Fleet) -> Option:
    """Work out what a plan means for a fleet."""
    from fedpriv.accounting.known_cohorts import known_cohorts_epsilon  # SciPy is slow to load

    mechanism, arriving = found.fitted_mechanism(), 1 - fleet.dropout
    known = math.inf
    if mechanism.amplified_only_by_sampling:
        costs = mechanism.total_cost(found.size, found.noise_multiplier)
        known = known_cohorts_epsilon(costs, found.delta)
    rounds = max(found.rounds, 1)
    noise = found.noise_multiplier * mechanism.summed_noise(rounds)
    if found.helper:
        noise *= math.sqrt(2)
    turns = found.rounds * found.size.sampling_rate * mechanism.filled_share(found.size)
    return Option(
        **asdict(found),
        known_cohorts_epsilon=known,
        noise_in_model=noise / (found.users_per_round * arriving * rounds),
        turns_per_user=turns,
        bytes_per_user=round(turns * (1 + arriving) * _BYTES_A_PARAMETER * fleet.parameters),
        days=found.rounds * fleet.round_minutes / (24 * 60),
    )
