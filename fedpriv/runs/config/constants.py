"""The public constants that a run derives once, before its first round."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any, Self

from fedpriv.accounting.accountants import Guarantee, account, default_delta
from fedpriv.accounting.fitting import Aim
from fedpriv.accounting.planning import calibrate_noise, fit_mechanism
from fedpriv.errors import InputError, warn
from fedpriv.privacy.arrivals import ArrivalCount
from fedpriv.privacy.clipping import user_weight
from fedpriv.privacy.estimators import ExactAverage, choose_estimator
from fedpriv.privacy.mechanism import Mechanism, RunSize
from fedpriv.privacy.registry import given_options, mechanism_named
from fedpriv.privacy.release import Costs
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.groups import OutageSettings, PrivacySettings
from fedpriv.runs.config.schedule import rounds_by_noise
from fedpriv.runs.config.settings import Settings, names_with

_DEFAULT_SHARE, _DEFAULT_MOST = 0.11, 200  # of users in a round


@dataclass(frozen=True, kw_only=True)
class Constants:
    """The values that depend on the population or on the budget. They never change on a resume."""

    users: int
    users_per_round: float
    delta: float
    total_weight: float
    mechanism: Mechanism
    noise_multiplier: float
    projected_users_per_round: float | None = None
    noise: str | None = None  # as the setting, where that was left open
    count_share: float | None = None  # of `ArrivalCount`, in a run that counts its updates
    projected_constants: dict[str, Any] | None = None  # of the projected run's mechanism, if any

    @classmethod
    def from_flat(cls, values: Mapping[str, Any], mechanism: str) -> Self:
        """Return the constants that `flat` gave, for the mechanism of this name."""
        own = {name: values[name] for name in values.keys() & {f.name for f in fields(cls)}}
        return cls(**own, mechanism=mechanism_named(mechanism).from_constants(values))

    def flat(self) -> dict[str, Any]:
        """Return the values by the names of their settings, as `resolved` in run.json has them."""
        values = asdict(self) | {"mechanism": None} | self.mechanism.constants()
        return {name: value for name, value in values.items() if value is not None}


def mechanism_options(privacy: PrivacySettings) -> dict[str, Any]:
    """Return what the user gave of the mechanism's own settings, refusing another's."""
    options = privacy.model_dump(include=set(names_with(Trait.OF_MECHANISM)))
    return given_options(privacy.mechanism, options)


def run_size(settings: Settings, population: int) -> RunSize:
    """Return the number of users, the cohort and the rounds.

    What the user declared is used as it is: only then does the noise not depend on who is in the
    data.
    """
    users = settings.privacy.users or population
    if not population / 2 <= users <= population * 2:
        raise InputError(
            f"`users` is declared as {users:,}, which is off by more than a factor of two. "
            "Declare about the real number of training users; 'fedpriv plan' projects ε for "
            "any other."
        )
    default = min(math.ceil(_DEFAULT_SHARE * users), _DEFAULT_MOST)
    cohort, least_words = settings.training.users_per_round or default, settings.text.min_tokens
    if cohort > users and least_words > 1:
        raise InputError(
            f"`users_per_round` is {cohort:,g}, but there are only {users:,} training users with "
            f"at least {least_words:,} tokens. Lower it, or lower `min_tokens`."
        )
    if cohort > users:
        raise InputError(
            f"`users_per_round` is {cohort:,g}; give at most the {users:,} training users."
        )
    return RunSize(users, cohort, settings.training.rounds)


def run_delta(privacy: PrivacySettings, size: RunSize) -> float:
    """Return the δ that the user gave, or else the default for so many users."""
    return privacy.delta or default_delta(size.users)


def require_same_population(settings: Settings, constants: Constants, population: int) -> None:
    """Refuse to resume on data that have visibly changed.

    Only the number of users is compared: a run folder must hold no fingerprint of private data.
    """
    run_size(settings, population)
    if settings.privacy.users is None and population != constants.users:
        raise InputError(
            f"This run began with {constants.users:,} training users, and its data now have "
            f"{population:,}. Restore the data, or start a new run from its model with `init`."
        )


def resolve_constants(
    settings: Settings, population: int, user_sizes: Iterable[float], spent: Costs
) -> Constants:
    """Derive the constants for so many users, after the ledger has `spent` this.

    `user_sizes` are the users' amounts of data, and are read only if they are needed.
    """
    privacy, size = settings.privacy, run_size(settings, population)
    total_weight = privacy.total_weight or size.users
    if privacy.total_weight is None and privacy.weight_cap is not None:
        total_weight = math.fsum(user_weight(amount, privacy.weight_cap) for amount in user_sizes)
    aim = _aim(privacy, size, total_weight, spent)
    kind, options = mechanism_named(privacy.mechanism), mechanism_options(privacy)
    projected = _projected_mechanism(privacy, size, aim)
    mechanism = (
        projected.scaled_down(size) if projected else fit_mechanism(kind, size, options, aim)
    )
    _warn_of_tiny_steps(size, total_weight, mechanism, settings.outages)
    noise_multiplier = aim.noise_multiplier
    if noise_multiplier is None:
        noise_multiplier = _calibrated_noise(privacy, size, mechanism, spent)
    return Constants(
        users=size.users,
        users_per_round=size.users_per_round,
        delta=run_delta(privacy, size),
        total_weight=total_weight,
        mechanism=mechanism,
        noise_multiplier=noise_multiplier,
        projected_users_per_round=_projected_cohort(privacy, size, noise_multiplier),
        projected_constants=projected.constants() if projected else None,
    )


def for_devices(constants: Constants, privacy: PrivacySettings) -> Constants:
    """Give a new deployed run its count of arrivals, and exact noise where that applies."""
    count = ArrivalCount.for_run(constants.users_per_round, constants.noise_multiplier)
    applies = constants.mechanism.independent_rounds and privacy.estimator == "fixed"
    noise = "exact" if applies and privacy.noise is None else None
    return replace(constants, count_share=count.share, noise=noise)


def _projected_mechanism(privacy: PrivacySettings, size: RunSize, aim: Aim) -> Mechanism | None:
    """Return the correlated noise of the larger run that this one stands for, if there is any."""
    kind = mechanism_named(privacy.mechanism)
    users, cohort = privacy.projected_users, privacy.projected_users_per_round
    if kind.independent_rounds or users is None or cohort is None:
        return None
    if aim.noise_multiplier is None:
        raise InputError(
            f"With `mechanism` {privacy.mechanism}, `projected_users` needs `noise_multiplier` or "
            "`noise_std` in the place of `epsilon`. 'fedpriv forecast' works it out."
        )
    large = Aim(
        delta=privacy.delta or default_delta(users),
        noise_multiplier=aim.noise_multiplier * cohort / size.users_per_round,
    )
    return fit_mechanism(
        kind, RunSize(users, cohort, size.rounds), mechanism_options(privacy), large
    )


def _warn_of_tiny_steps(
    size: RunSize, total_weight: float, mechanism: Mechanism, outages: OutageSettings
) -> None:
    if total_weight > 2 * size.users:
        warn(
            "`total_weight` is far above the number of users, though nobody weighs more than 1, "
            "so the model's steps shrink in proportion. Declare about the real total."
        )
    asked_and_online = size.users_per_round * outages.availability
    if mechanism.takes_whoever_is_online:
        asked_and_online = min(size.users_per_round, size.users * outages.availability)
    answering = asked_and_online * (1 - outages.dropout)
    if answering < min(1, size.users_per_round):
        warn(
            "With this `availability` and `dropout`, less than one user is expected to answer in a "
            "round, and every round is charged in full."
        )


def _aim(privacy: PrivacySettings, size: RunSize, total_weight: float, spent: Costs) -> Aim:
    """Return the noise that the user gave, or else about how much ε is left for the rounds."""
    delta = run_delta(privacy, size)
    if privacy.epsilon is not None:
        before = min(account(spent, delta, privacy.accountant).epsilon, privacy.epsilon)
        return Aim(delta=delta, epsilon=math.sqrt(privacy.epsilon**2 - before**2))
    noise = privacy.noise_multiplier or 0.0
    estimator = choose_estimator(privacy.estimator, total_weight, privacy.min_total_weight)
    if privacy.noise_std and not isinstance(estimator, ExactAverage):
        noise = privacy.noise_std / estimator.sensitivity(size.sampling_rate, privacy.clip_norm)
    return Aim(delta=delta, noise_multiplier=noise)


def _calibrated_noise(
    privacy: PrivacySettings, size: RunSize, mechanism: Mechanism, spent: Costs
) -> float:
    # Rounds whose noise the schedule sets have a known cost, and the others get what is left.
    rounds = rounds_by_noise(privacy.schedule, None, 0, size.rounds)
    unscheduled, committed = replace(size, rounds=rounds.pop(None, 0)), Counter(spent)
    for noise, count in rounds.items():
        committed.update(mechanism.total_cost(replace(size, rounds=count), noise or 0.0))
    budget = Guarantee(privacy.epsilon or 0.0, run_delta(privacy, size), privacy.accountant)
    return calibrate_noise(committed, partial(mechanism.total_cost, unscheduled), budget)


def _projected_cohort(privacy: PrivacySettings, size: RunSize, noise: float) -> float | None:
    if privacy.projected_users is None or noise == 0:
        return None
    cohort = privacy.projected_users_per_round or round(size.users_per_round / noise, 6)
    if cohort > privacy.projected_users:
        raise InputError(
            f"The projection needs {cohort:,.0f} users a round, which is more than "
            "`projected_users`. Raise that, or lower `projected_users_per_round`."
        )
    return cohort
