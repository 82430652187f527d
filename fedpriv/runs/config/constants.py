"""The public constants that a run derives once, before its first round."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from fedpriv.accounting.accountants import Costs, Guarantee, default_delta
from fedpriv.accounting.planning import calibrate_noise, planned_cost, warn_of_empty_places
from fedpriv.errors import InputError, warn
from fedpriv.privacy.blt import Limits
from fedpriv.privacy.clipping import user_weight
from fedpriv.privacy.estimators import ExactAverage, choose_estimator
from fedpriv.runs.config.schedule import rounds_by_noise
from fedpriv.runs.config.settings import Settings

_DEFAULT_SHARE, _DEFAULT_MOST = 0.11, 200  # of users in a round


def population_constants(settings: Settings, population: int) -> dict[str, Any]:
    """Return the number of users, the cohort and δ.

    What the user declared is used as it is: only then does the noise not depend on who is in the
    data.
    """
    users = settings.users or population
    if not population / 2 <= users <= population * 2:
        raise InputError(
            f"`users` is declared as {users:,}, which is off by more than a factor of two. "
            "Declare about the real number of training users; 'fedpriv plan' projects ε for "
            "any other."
        )
    cohort = settings.users_per_round or min(math.ceil(_DEFAULT_SHARE * users), _DEFAULT_MOST)
    if cohort > users:
        raise InputError(
            f"`users_per_round` is {cohort:,g}, but there are only {users:,} training users with "
            f"at least {settings.min_tokens:,} tokens. Lower it, or lower `min_tokens`."
            if settings.min_tokens > 1
            else f"`users_per_round` is {cohort:,g}; give at most the {users:,} training users."
        )
    delta = settings.delta or default_delta(users)
    return {"users": users, "users_per_round": cohort, "delta": delta}


def require_same_population(settings: Settings, resolved: dict[str, Any], population: int) -> None:
    """Refuse to resume on data that have visibly changed.

    Only the number of users is compared: a run folder must hold no fingerprint of private data.
    """
    population_constants(settings, population)
    if settings.users is None and population != resolved["users"]:
        raise InputError(
            f"This run began with {resolved['users']:,} training users, and its data now have "
            f"{population:,}. Restore the data, or start a new run from its model with `init`."
        )


def resolve_constants(
    settings: Settings, population: int, sizes: Iterable[float], spent: Costs
) -> dict[str, Any]:
    """Return all the settings that depend on the population or on the budget.

    `sizes` are the users' amounts of data, and are read only if they are needed.
    """
    constants = population_constants(settings, population)
    total_weight = settings.total_weight or constants["users"]
    if settings.total_weight is None and settings.weight_cap is not None:
        total_weight = math.fsum(user_weight(size, settings.weight_cap) for size in sizes)
    constants["total_weight"] = total_weight
    limits = None
    if settings.mechanism == "ftrl":
        population_and_run = (constants["users"], constants["users_per_round"], settings.rounds)
        limits = Limits.choose(
            *population_and_run, settings.min_separation, settings.max_participations
        )
        constants |= asdict(limits)
        warn_of_empty_places(limits.filled_share(*population_and_run))
    _warn_of_tiny_steps(settings, constants)
    constants["noise_multiplier"] = noise = _noise_multiplier(settings, constants, spent, limits)
    if settings.projected_users is not None and noise > 0:
        cohort = settings.projected_users_per_round or round(
            constants["users_per_round"] / noise, 6
        )
        if cohort > settings.projected_users:
            raise InputError(
                f"The projection needs {cohort:,.0f} users a round, which is more than "
                "`projected_users`. Raise that, or lower `projected_users_per_round`."
            )
        constants["projected_users_per_round"] = cohort
    return constants


def _warn_of_tiny_steps(settings: Settings, constants: dict[str, Any]) -> None:
    if constants["total_weight"] > 2 * constants["users"]:
        warn(
            "`total_weight` is far above the number of users, though nobody weighs more than 1, "
            "so the model's steps shrink in proportion. Declare about the real total."
        )
    answering = constants["users"] * settings.availability * (1 - settings.dropout)
    if answering < 1:
        warn(
            "With this `availability` and `dropout`, less than one user is expected to answer in a "
            "round, and every round is charged in full."
        )


def _noise_multiplier(
    settings: Settings, constants: dict[str, Any], spent: Costs, limits: Limits | None
) -> float:
    rate = constants["users_per_round"] / constants["users"]
    if settings.epsilon is not None:
        counts = rounds_by_noise(settings.schedule, None, 0, settings.rounds)
        scheduled = Counter({(rate, z): n for z, n in counts.items() if z is not None})
        budget = Guarantee(settings.epsilon, constants["delta"], settings.accountant)
        return calibrate_noise(
            Counter(spent) + scheduled,
            lambda z: planned_cost(rate, z, counts[None], limits),
            budget,
        )
    weights = (constants["total_weight"], settings.min_total_weight)
    estimator = choose_estimator(settings.estimator, *weights)
    if not settings.noise_std or isinstance(estimator, ExactAverage):
        return settings.noise_multiplier or 0.0
    return settings.noise_std / estimator.sensitivity(rate, settings.clip_norm)
