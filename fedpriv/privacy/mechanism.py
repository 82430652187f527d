"""What a mechanism must say and do. `poisson`, `banded` and `blt` are the three that fedpriv has.

A mechanism decides who takes part in each round, how the rounds' noise is related, and what that
costs. Planning, the ledger, the statement and the audit ask it, and never test its name.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Stream
from fedpriv.privacy.release import ADD_OR_REMOVE, ZERO_OUT, Costs, Release

MOST_ROUNDS = 10**8
_LAGS = 256  # rounds, after which next to nothing is left of a draw's noise


@dataclass(frozen=True)
class RunSize:
    """The public size of a run, which a mechanism is fitted to."""

    users: int
    users_per_round: float
    rounds: int

    @property
    def sampling_rate(self) -> float:
        """The share of the users who are expected in a round."""
        return self.users_per_round / self.users


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """The users that a round's cohort is chosen from."""

    count: int
    users_per_round: float
    # A hash of each candidate's id, for a mechanism that samples by key or takes whoever is online.
    keys: NDArray[np.uint64] | None = None


@dataclass(kw_only=True)
class Secrets:
    """What a mechanism remembers between rounds. Whoever reads it may be able to undo the noise."""

    id: str  # of one unbroken history; a run that has lost its secrets starts another
    step: int = 0  # how many rounds this history has had
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    # Large arrays, by the step that made them. They never change, so each is stored only once.
    vectors: dict[int, NDArray[Any]] = field(default_factory=dict)


class NoiseModel:
    """How an audit reads one run's rounds. This base class is for independent noise.

    A subclass must not call its mechanism's code, or a fault there would cancel itself.
    """

    def cohort_rate(self, release: Release, parameters: RoundParameters) -> float:
        """Return the share of the users' total weight that the sum is divided by."""
        return release.sampling_rate

    def least_separation(self, release: Release) -> int:
        """Return how many rounds apart the charge claims that a user's turns are, at the least."""
        return 1

    def decorrelate(
        self, release: Release, noise: NDArray[np.float64]
    ) -> tuple[NDArray[np.float64], float]:
        """Return a round's independent noise, and the multiplier that its charge claims for it."""
        return noise, release.noise_multiplier


@dataclass(frozen=True, kw_only=True)
class Mechanism(ABC):
    """A way to make a run private. The fields of a subclass are its public constants.

    They are stored with the run and with each charge, so they must be JSON numbers or lists of
    them. A field with the name of a setting can be given by the user. A field that is added later
    needs the default None, which stands for what earlier runs did and is not stored.
    """

    name: ClassVar[str]  # the value of the `mechanism` setting
    title: ClassVar[str]  # for people, such as "DP-FTRL"
    neighbours: ClassVar[str]  # the relation under which its costs are true
    assumptions: ClassVar[tuple[str, ...]] = ()  # for the statement, beyond those of every run
    most_rounds: ClassVar[int] = MOST_ROUNDS
    keeps_secrets: ClassVar[bool] = False  # in `Secrets`, which then outlast a restart
    samples_by_key: ClassVar[bool] = False  # from all users, whose lasting keys it needs
    takes_whoever_is_online: ClassVar[bool] = False  # rather than sampling from all users
    prepays_steps: ClassVar[bool] = False  # a step that an earlier one paid for has the rate 0
    correlated_noise: ClassVar[bool] = False  # presets then choose momentum for the server
    # Whether each round is a Poisson-sampled Gaussian mechanism of its own. Only then are adaptive
    # clipping, schedules and other estimators accounted for.
    independent_rounds: ClassVar[bool] = False
    # Whether its costs owe nothing to secret cohorts but through their sampling rates. Only then
    # does a statement give an ε against someone who knows the cohorts.
    amplified_only_by_sampling: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if cls.neighbours not in (ADD_OR_REMOVE, ZERO_OUT):
            raise TypeError(f"{cls.__name__} has a neighbouring relation that no ledger knows.")

    # Planning

    @classmethod
    def for_run(cls, size: RunSize, options: Mapping[str, Any]) -> Self:
        """Return the mechanism for a run. `options` has the fields that the user gave."""
        return cls(**options)

    @classmethod
    def alternatives(cls, size: RunSize, options: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Return the options to choose among by `summed_noise`, the simplest first."""
        return [options]

    def scaled_down(self, size: RunSize) -> Self:
        """Return the mechanism for a smaller run that is to have this one's noise."""
        return self

    def summed_noise(self, rounds: int) -> float:
        """Return the typical size of the noise's running sum, for a noise multiplier of 1."""
        return math.sqrt((rounds + 1) / 2)

    @abstractmethod
    def round_costs(
        self, sampling_rate: float, noise_multiplier: float, first_step: int, rounds: int
    ) -> Counter[tuple[float, ...]]:
        """Return what so many rounds are charged, each as a Poisson-sampled Gaussian release."""

    def total_cost(self, size: RunSize, noise_multiplier: float) -> Costs:
        """Return the cost of a whole run. Override this if there is a quicker, equal form."""
        return self.round_costs(size.sampling_rate, noise_multiplier, 0, size.rounds)

    @classmethod
    def largest_cohort(cls, users: int, options: Mapping[str, Any]) -> int:
        """Return the largest cohort that so many users could fill in every round."""
        return users

    def filled_share(self, size: RunSize) -> float:
        """Return the share of the cohorts' places that the users are allowed to fill."""
        return 1.0

    # A round

    @abstractmethod
    def choose_cohort(
        self, parameters: RoundParameters, candidates: Candidates, secrets: Secrets, stream: Stream
    ) -> NDArray[np.intp]:
        """Return the cohort's ascending positions among the candidates. It may update `secrets`."""

    def correlate(self, noise: NDArray[np.float64], secrets: Secrets) -> NDArray[np.float64]:
        """Return the noise to add, given fresh Gaussian noise. It may update `secrets`."""
        return noise

    def noise_response(self) -> NDArray[np.float64]:
        """Return what fresh noise of size 1 adds to its own round, and to each of the next."""
        secrets, response = Secrets(id=""), np.zeros(_LAGS)
        for step in range(_LAGS):
            secrets.step = step
            response[step] = self.correlate(np.array([float(step == 0)]), secrets)[0]
        return response

    def noise_gain(self) -> float:
        """Return the size of one round's noise, for fresh noise of size 1."""
        return math.hypot(*self.noise_response())

    def require_model_fits(self, coordinates: int) -> None:
        """Refuse a model with too many parameters for what the mechanism remembers."""

    def secret_bytes(self, coordinates: int, users: int) -> int:
        """Return the most that the secrets take on disk, so that room can be checked first."""
        return 0

    def limits_for_devices(self, release: Release) -> Mapping[str, Any] | None:
        """Return the limits on taking part that a device should check for itself, if any.

        Devices know only DP-FTRL's; `federation.wire` says how their messages may grow.
        """
        return None

    # The ledger

    def release(self, parameters: RoundParameters, secrets: Secrets) -> Release:
        """Return the charge for the next round."""
        sampled = parameters.release
        costs = self.round_costs(sampled.sampling_rate, sampled.noise_multiplier, secrets.step, 1)
        ((rate, multiplier),) = costs or [(0.0, sampled.noise_multiplier)]
        history = {"id": secrets.id, "step": secrets.step} if self.keeps_secrets else {}
        return replace(
            sampled,
            sampling_rate=rate,
            noise_multiplier=multiplier,
            mechanism=self.name,
            details={**history, "noise_multiplier": sampled.noise_multiplier, **self.constants()},
        )

    @classmethod
    def could_have_made(cls, release: Release) -> bool:
        """Say whether a release that bears this mechanism's name is one that it could have made."""
        details, history = release.details, {"id", "step"} if cls.keeps_secrets else set()
        if not isinstance(details, dict):
            return False
        try:
            constants = cls.from_constants(details).constants()
        except (InputError, KeyError, TypeError, ValueError):
            return False
        return details.keys() == {*history, "noise_multiplier", *constants}

    @classmethod
    def repeated_cost(cls, release: Release) -> tuple[float, ...]:
        """Return a step's cost in a ledger that holds some steps twice. By default it is unbounded.

        No ledger accepts a repeated step, but the first release of fedpriv wrote some.
        """
        return (1.0, 0.0)

    # Statements and audits

    @classmethod
    def field_names(cls) -> list[str]:
        """Return the names of its public constants."""
        return [constant.name for constant in fields(cls)]

    @classmethod
    def from_constants(cls, facts: Mapping[str, Any]) -> Self:
        """Return the mechanism whose constants are among these, as a run or a charge has them."""
        stored = (f.name for f in fields(cls) if f.name in facts or f.default is MISSING)
        return cls(**{name: facts[name] for name in stored})

    def constants(self) -> dict[str, Any]:
        """Return its public constants as they are stored."""
        values = {name: getattr(self, name) for name in self.field_names()}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value is not None
        }

    @abstractmethod
    def describe(self) -> str:
        """Return its constants as a phrase, such as "at most 2 turns a user", or "" for none."""

    def noise_model(self) -> NoiseModel:
        """Return what an audit should expect of a new run's noise."""
        return NoiseModel()
