"""The attacker, who sees each round's noised average and looks for the canaries in it."""

import math

import numpy as np
from numpy.typing import NDArray

from fedpriv.analysis.canaries import Canaries
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.parameters import RoundParameters

_MOST_ROUNDS_AT_ONCE = 128
_FLOOR = 1e-12
_GAINS = 2.0 ** np.arange(-8, 8.5, 0.5)  # how much more strongly than expected a canary may show


class Observer:
    """Gathers evidence on `count` canaries, each of which takes part in a round at `rate`."""

    def __init__(self, canaries: Canaries, count: int, rate: float) -> None:
        self._rate = rate
        self._canaries, coordinates = canaries, len(canaries.support)
        self._vectors = np.stack([canaries.direction(canary) for canary in range(count)])
        # Least squares keeps canaries from masking each other, where there is room for it.
        self._separable = coordinates >= 4 * count
        gram = (self._vectors @ self._vectors.T).astype(np.float64)
        self._unmix = np.linalg.inv(gram) if self._separable else np.diag(1 / np.diag(gram))
        self._window = min(max(coordinates // 20, 1), _MOST_ROUNDS_AT_ONCE)
        self._waiting: list[tuple[Update, NDArray[np.float32], float]] = []
        self._odds = np.zeros((len(_GAINS), count))
        self._shift, self._energy = np.zeros(count), 0.0
        self.overflowed = False  # which no average of clipped updates can

    def __call__(
        self, model: NDArray[np.floating], average: Update, parameters: RoundParameters
    ) -> None:
        """Take in one round: the model before it, its release and its public constants."""
        divisor = parameters.estimator.denominator(parameters.sampling_rate, 0.0)
        height = parameters.clipping.clip_norm / divisor
        seen = average[self._canaries.support].astype(np.float64)
        if not np.isfinite(seen).all():
            self.overflowed = True
            return
        scale = float(np.linalg.norm(seen))  # divided out, so that no round drowns the others
        if scale == 0:
            return
        self._waiting.append((seen / scale, self._canaries.round_signs(model), height / scale))
        if len(self._waiting) == self._window:
            self._digest()

    def scores(self, known: slice) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each canary's log odds of being present, and its shift in standard deviations.

        The shift is standard normal for an absent canary. After one round it is sqrt(d) times the
        cosine between the canary and the model's change. The `known` canaries, which are present,
        show how strongly any does.
        """
        self._digest()
        likeliest = np.argmax(self._odds[:, known].sum(axis=1) - 1e-9 * abs(np.log(_GAINS)))
        return self._odds[likeliest], self._shift / math.sqrt(self._energy or 1)

    def _digest(self) -> None:
        if not self._waiting:
            return
        averages, signs, heights = map(np.array, zip(*self._waiting, strict=True))
        self._waiting = []
        cleaned = _without_other_rounds(averages) * signs
        found = (cleaned.astype(np.float32) @ self._vectors.T) @ self._unmix
        rest = cleaned - found.astype(np.float32) @ self._vectors if self._separable else cleaned
        freedom = cleaned.shape[1] - len(self._vectors) * self._separable - len(cleaned) + 1
        noise = np.sqrt((rest**2).sum(axis=1) / freedom * np.diag(self._unmix).mean())
        noise = np.maximum(noise, _FLOOR * heights)[:, None]
        signal, found = heights[:, None] / noise, found / noise
        height = _GAINS[:, None, None] * signal
        with np.errstate(divide="ignore"):
            sampled = np.log(self._rate) + height * found - height**2 / 2
            self._odds += np.logaddexp(np.log1p(-self._rate), sampled).sum(axis=1)
        self._shift += (signal * found).sum(axis=0)
        self._energy += float((signal**2).sum())


def _without_other_rounds(averages: NDArray[np.float64]) -> NDArray[np.float64]:
    """Subtract from each round what the others predict of it: real updates, and reused noise."""
    gram = averages @ averages.T
    ridge = 1e-9 * np.trace(gram) / len(gram) or 1.0
    precision = np.linalg.inv(gram + ridge * np.eye(len(gram)))
    return np.asarray(precision @ averages / np.diag(precision)[:, None])
