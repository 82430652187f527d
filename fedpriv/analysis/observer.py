"""The attacker, who sees each round's noised average and looks for the canaries in it."""

import math

import numpy as np
from numpy.typing import NDArray

from fedpriv.analysis.canaries import Canaries
from fedpriv.privacy.clipping import Update
from fedpriv.privacy.mechanism import Mechanism

_MOST_ROUNDS_AT_ONCE = 128
_FLOOR = 1e-12


class Observer:
    """Gathers evidence on the first `count` canaries, without knowing which are present."""

    def __init__(self, canaries: Canaries, count: int) -> None:
        self._canaries, coordinates = canaries, len(canaries.support)
        self._vectors = np.stack([canaries.direction(canary) for canary in range(count)])
        # Least squares keeps canaries from masking each other, where there is room for it.
        self._separable = coordinates >= 4 * count
        gram = (self._vectors @ self._vectors.T).astype(np.float64)
        self._unmix = np.linalg.inv(gram) if self._separable else np.diag(1 / np.diag(gram))
        self._window = min(max(coordinates // 20, 1), _MOST_ROUNDS_AT_ONCE)
        self._waiting: list[tuple[Update, NDArray[np.float32], float, float]] = []
        self._odds, self._shift, self._energy = np.zeros(count), np.zeros(count), 0.0
        self.overflowed = False  # which no average of clipped updates can

    def __call__(self, model: NDArray[np.floating], average: Update, mechanism: Mechanism) -> None:
        """Take in one round: the model before it, its release and its public constants."""
        rate = mechanism.sampling_rate
        height = mechanism.clipping.clip_norm / mechanism.estimator.denominator(rate, 0.0)
        seen = average[self._canaries.support].astype(np.float64)
        if not np.isfinite(seen).all():
            self.overflowed = True
            return
        scale = float(np.linalg.norm(seen)) or 1.0  # so that no round drowns the others
        self._waiting.append(
            (seen / scale, self._canaries.round_signs(model), height / scale, rate)
        )
        if len(self._waiting) == self._window:
            self._digest()

    def scores(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each canary's log odds of being present, and its shift in standard deviations.

        The shift is standard normal for an absent canary. After one round it is sqrt(d) times the
        cosine between the canary and the model's change.
        """
        self._digest()
        return self._odds, self._shift / math.sqrt(self._energy or 1)

    def _digest(self) -> None:
        if not self._waiting:
            return
        averages, signs, heights, rates = map(np.array, zip(*self._waiting, strict=True))
        self._waiting = []
        cleaned = _without_other_rounds(averages) * signs
        found = (cleaned.astype(np.float32) @ self._vectors.T) @ self._unmix
        rest = cleaned - found.astype(np.float32) @ self._vectors if self._separable else cleaned
        freedom = cleaned.shape[1] - len(self._vectors) * self._separable - len(cleaned) + 1
        noise = np.sqrt((rest**2).sum(axis=1) / freedom * np.diag(self._unmix).mean())
        noise = np.maximum(noise, _FLOOR * heights)[:, None]
        signal, found, rates = heights[:, None] / noise, found / noise, rates[:, None]
        with np.errstate(divide="ignore"):
            sampled = np.log(rates) + signal * found - signal**2 / 2
            self._odds += np.logaddexp(np.log1p(-rates), sampled).sum(axis=0)
        self._shift += (signal * found).sum(axis=0)
        self._energy += float((signal**2).sum())


def _without_other_rounds(averages: NDArray[np.float64]) -> NDArray[np.float64]:
    """Subtract from each round what the others predict of it: real updates, and reused noise."""
    gram = averages @ averages.T
    ridge = 1e-9 * np.trace(gram) / len(gram) or 1.0
    precision = np.linalg.inv(gram + ridge * np.eye(len(gram)))
    return np.asarray(precision @ averages / np.diag(precision)[:, None])
