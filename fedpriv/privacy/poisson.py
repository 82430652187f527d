"""The paper's mechanism: a secret Poisson sample and fresh Gaussian noise in every round."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.mechanism import Candidates, Mechanism, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Stream
from fedpriv.privacy.release import ADD_OR_REMOVE, POISSON, Release
from fedpriv.privacy.sampling import SAMPLERS


@dataclass(frozen=True, kw_only=True)
class PoissonSampling(Mechanism):
    """DP-FedAvg and DP-FedSGD as McMahan et al. (2018) give them.

    Assumes: nobody learns who was sampled.
    Guarantees: each round is a Poisson-sampled Gaussian mechanism with the charged sampling rate
    and noise multiplier, for one user added or removed (the paper's Theorem 1).
    """

    name = POISSON
    title = "Poisson sampling"
    neighbours = ADD_OR_REMOVE
    independent_rounds = True
    amplified_only_by_sampling = True

    def round_costs(
        self, sampling_rate: float, noise_multiplier: float, first_step: int, rounds: int
    ) -> Counter[tuple[float, ...]]:
        """Return the same cost for every round."""
        return Counter({(sampling_rate, noise_multiplier): rounds})

    def choose_cohort(
        self, parameters: RoundParameters, candidates: Candidates, secrets: Secrets, stream: Stream
    ) -> NDArray[np.intp]:
        """Sample each user independently. Only a baseline without noise can sample otherwise."""
        return SAMPLERS[parameters.sampling](candidates.count, parameters.sampling_rate, stream)

    def release(self, parameters: RoundParameters, secrets: Secrets) -> Release:
        """Return the round as it is, since it needs no further details."""
        return parameters.release

    @classmethod
    def could_have_made(cls, release: Release) -> bool:
        """Say whether the release is one without details."""
        return release.details is None

    def describe(self) -> str:
        """Return nothing, since it has no constants of its own."""
        return ""
