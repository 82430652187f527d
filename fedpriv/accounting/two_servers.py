"""What releases cost when a second server adds as much noise again."""

import math
from collections import Counter

from fedpriv.privacy.release import Costs


def against_outsiders(costs: Costs) -> Costs:
    """Return the costs for someone who knows neither server's noise.

    Two independent noises with the same correlation add up to one of sqrt(2) times their size.
    """
    both: Counter[tuple[float, ...]] = Counter()
    for (rate, noise, *rest), count in costs.items():
        both[rate, math.sqrt(2) * noise, *rest] += count  # two products may round to one float
    return both
