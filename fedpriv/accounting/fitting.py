"""Choosing among a mechanism's alternatives, such as its numbers of bands.

Calibrating each with a real accountant would take up to a minute, so they are ranked by a quick
estimate of ε. The estimate only ranks: no ε that is shown or enforced comes from it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedpriv.privacy.mechanism import Mechanism, RunSize
from fedpriv.privacy.release import Costs

_NEAR_ENOUGH = 1.002  # an earlier alternative, which needs less memory, may have this much more
_LEAST_NOISE, _MOST_NOISE = 0.05, 1e5
_LAMBDAS = np.geomspace(1e-3, 50, 96)  # the Rényi orders less 1, over the noise multiplier
_STEP = 0.4  # of the integral over the noise, in standard deviations


@dataclass(frozen=True, kw_only=True)
class Aim:
    """What is known of a run's privacy before its mechanism is: its noise, or else its ε."""

    delta: float
    noise_multiplier: float | None = None
    epsilon: float = math.inf


def best_options(
    kind: type[Mechanism], size: RunSize, options: Mapping[str, Any], aim: Aim
) -> Mapping[str, Any]:
    """Return the alternative that leaves the least noise in the model at the run's ε.

    If the noise multiplier is given, ε depends on the choice. The answer is then the first
    alternative that no later one beats at the ε which it spends.
    """
    choices, noise = kind.alternatives(size, options), aim.noise_multiplier
    if len(choices) == 1 or (noise is not None and not _LEAST_NOISE <= noise <= _MOST_NOISE):
        return choices[0]
    mechanisms = [kind.for_run(size, choice) for choice in choices]
    summed = [mechanism.summed_noise(size.rounds) for mechanism in mechanisms]
    if noise is None:
        errors = [
            unit * _estimate_noise(mechanism, size, aim)
            for mechanism, unit in zip(mechanisms, summed, strict=True)
        ]
        return choices[int(np.argmax(np.array(errors) <= _NEAR_ENOUGH * min(errors)))]

    def spends(place: int, error: float) -> float:
        costs = mechanisms[place].total_cost(size, error / summed[place])
        return _estimate_epsilon(costs, aim.delta)

    def is_beaten(place: int) -> bool:
        error = noise * summed[place]
        own, later = spends(place, error), range(place + 1, len(mechanisms))
        return any(spends(other, error / _NEAR_ENOUGH) < own for other in later)

    return next(choice for place, choice in enumerate(choices) if not is_beaten(place))


def _estimate_noise(mechanism: Mechanism, size: RunSize, aim: Aim) -> float:
    from scipy.optimize import brentq

    def excess(log_noise: float) -> float:
        costs = mechanism.total_cost(size, math.exp(log_noise))
        return _estimate_epsilon(costs, aim.delta) - aim.epsilon

    least, most = math.log(_LEAST_NOISE), math.log(_MOST_NOISE)
    if excess(least) <= 0:
        return _LEAST_NOISE
    if excess(most) >= 0:
        return _MOST_NOISE
    return math.exp(brentq(excess, least, most, xtol=1e-4))


def _estimate_epsilon(costs: Costs, delta: float) -> float:
    """Estimate the Rényi accountant's ε by a sum over a grid, in about a millisecond."""
    lambdas = _LAMBDAS * min(noise for _, noise in costs)
    log_moments = np.zeros(len(lambdas))
    for (rate, noise), count in costs.items():
        draws = np.arange(-8, 8 + (lambdas[-1] + 1) / noise, _STEP)
        unsampled = math.log1p(-rate) if rate < 1 else -math.inf
        losses = np.logaddexp(unsampled, math.log(rate) + draws / noise - 0.5 / noise**2)
        log_chances = -(draws**2) / 2 - np.logaddexp.reduce(-(draws**2) / 2)
        exponents = np.outer(lambdas + 1, losses) + log_chances
        log_moments += count * np.logaddexp.reduce(exponents, axis=1)
    epsilons = (log_moments - np.log(delta * (lambdas + 1))) / lambdas - np.log1p(1 / lambdas)
    return float(epsilons.min())
