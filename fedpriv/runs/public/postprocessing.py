"""What public data add to a private round: a projection, and a share of a public update.

Both change only the noised average, so neither can weaken the guarantee.
"""

from dataclasses import dataclass

import numpy as np

from fedpriv.federation.state import ServerState
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.runs.config.groups import PublicSettings
from fedpriv.runs.public.cohorts import PublicCohorts
from fedpriv.runs.store.basis import Basis


@dataclass(frozen=True)
class PublicPostprocessing:
    """The post-processing of a run of so many `rounds`."""

    settings: PublicSettings
    rounds: int
    basis: Basis | None
    cohorts: PublicCohorts | None

    def apply(self, average: Update, state: ServerState, parameters: RoundParameters) -> Update:
        """Return the average to step with, in the round that follows `state`."""
        number = state.round + 1
        if self.basis is not None and self.settings.basis_noise == "full":
            # New noise outside the span has the same law as projecting before the noise.
            stream = parameters.randomness.stream("basis", number)
            noise = gaussian_noise(average.size, parameters.noise_std, stream)
            average = self.basis.project(average - noise) + noise
        elif self.basis is not None:
            average = self.basis.project(average)
        if self.cohorts is not None and (weight := self._weight(number)):
            public = self.cohorts.average(state, parameters.clipping)
            average = weight * public + (1 - weight) * average
        return average

    def _weight(self, number: int) -> float:
        first, last = self.settings.public_weight, self.settings.final_public_weight
        if last is None:
            return first
        return float(np.interp(number, [1, max(self.rounds, 2)], [first, last]))
