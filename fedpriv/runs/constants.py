"""The public constants that a run derives once, before its first round."""

import math
from collections.abc import Iterable
from typing import Any

from fedpriv.accounting.accountants import Guarantee, Schedule, default_delta
from fedpriv.accounting.planning import calibrate_noise
from fedpriv.errors import InputError
from fedpriv.privacy.clipping import user_weight
from fedpriv.runs.settings import Settings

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


def resolve_constants(
    settings: Settings, population: int, sizes: Iterable[float], spent: Schedule
) -> dict[str, Any]:
    """Return all the settings that depend on the population or on the budget.

    `sizes` are the users' amounts of data, and are read only if they are needed.
    """
    constants = population_constants(settings, population)
    total_weight = settings.total_weight or constants["users"]
    if settings.total_weight is None and settings.weight_cap is not None:
        total_weight = math.fsum(user_weight(size, settings.weight_cap) for size in sizes)
    noise_multiplier = settings.noise_multiplier
    if settings.epsilon is not None:
        budget = Guarantee(settings.epsilon, constants["delta"], settings.accountant)
        sampling_rate = constants["users_per_round"] / constants["users"]
        noise_multiplier = calibrate_noise(spent, sampling_rate, settings.rounds, budget)
    return constants | {"total_weight": total_weight, "noise_multiplier": noise_multiplier}
