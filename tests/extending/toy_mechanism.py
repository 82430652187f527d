"""A whole mechanism in one file, as docs/extending.md describes it."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.release import ZERO_OUT


@dataclass(frozen=True, kw_only=True)
class Resting(Mechanism):
    """Takes whoever is online and was not in the last cohort, and claims nothing for that."""

    name = "resting"
    title = "Resting cohorts"
    neighbours = ZERO_OUT
    assumptions = ("Who rests depends on nobody's data.",)
    keeps_secrets = True
    takes_whoever_is_online = True

    places: int

    @classmethod
    def for_run(cls, size, options):
        return cls(places=math.ceil(size.users_per_round))

    def round_costs(self, sampling_rate, noise_multiplier, first_step, rounds):
        return Counter({(1.0, noise_multiplier): rounds})

    def choose_cohort(self, parameters, candidates, secrets, stream):
        rested = np.flatnonzero(~np.isin(candidates.keys, secrets.arrays.get("last", [])))
        chosen = np.sort(rested[np.argsort(stream.words(len(rested)))[: self.places]])
        secrets.arrays["last"] = candidates.keys[chosen]
        return chosen

    def describe(self):
        return f"{self.places} places a round"
