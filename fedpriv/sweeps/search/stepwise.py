"""The search of earlier releases, with which a comparison that they began carries on."""

import itertools
from collections.abc import Iterator

from fedpriv.runs.config.settings import Settings
from fedpriv.sweeps.plan import Values
from fedpriv.sweeps.search.outcome import Found, Measure

_FACTORS = {"client_lr": 3.0, "server_lr": 2.0, "clip_norm": 3.0}


def stepwise_search(settings: Settings, start: Values, trials: int, measure: Measure) -> Found:
    """Return the best of `trials` points, by steps up or down along one knob at a time."""
    best, best_merit, tried = start, measure(start), [start]
    refinement = 1.0
    while len(tried) < trials:
        before = best
        for name in start:
            for point in itertools.islice(
                _steps(best, name, refinement, tried), trials - len(tried)
            ):
                tried.append(point)
                if (found := measure(point)) > best_merit:
                    best, best_merit = point, found
                    break
        if best == before:
            refinement /= 2
        if refinement < 1e-3:  # every point that three digits can tell apart has been tried
            break
    return Found(best)


def _steps(centre: Values, name: str, refinement: float, tried: list[Values]) -> Iterator[Values]:
    for sign in (1, -1):
        value = centre[name] * _FACTORS[name] ** (sign * refinement)
        if (point := centre | {name: float(f"{value:.3g}")}) not in tried:
            yield point
