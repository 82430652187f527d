"""What public data add to a private round: a projection, and a share of a public update.

Both change only the noised average, so neither can weaken the guarantee.
"""

from dataclasses import dataclass

import numpy as np

from fedpriv.privacy.clipping import Update
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.round import RoundParameters
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.public.basis import Basis
from fedpriv.runs.public.cohorts import PublicCohorts
from fedpriv.training.layout import Arrays


@dataclass(frozen=True)
class PublicPostprocessing:
    """A strategy's post-processing."""

    settings: Settings
    basis: Basis | None
    cohorts: PublicCohorts | None

    def __call__(
        self, average: Update, number: int, model: Arrays, mechanism: RoundParameters
    ) -> Update:
        if self.basis is not None and self.settings.basis_noise == "full":
            # New noise outside the span has the same law as projecting before the noise.
            stream = mechanism.randomness.stream("basis", number)
            noise = gaussian_noise(average.size, mechanism.noise_std, stream)
            average = self.basis.project(average - noise) + noise
        elif self.basis is not None:
            average = self.basis.project(average)
        if self.cohorts is not None and (weight := self._weight(number)):
            public = self.cohorts.average(number, model, mechanism.clipping)
            average = weight * public + (1 - weight) * average
        return average

    def _weight(self, number: int) -> float:
        first, last = self.settings.public_weight, self.settings.final_public_weight
        if last is None:
            return first
        return float(np.interp(number, [1, max(self.settings.rounds, 2)], [first, last]))
