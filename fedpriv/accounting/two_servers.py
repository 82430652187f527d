"""What releases cost when a second server adds as much noise again."""

import math

from fedpriv.privacy.release import Costs


def against_outsiders(costs: Costs) -> Costs:
    """Return the costs for someone who knows neither server's noise.

    Two independent noises with the same correlation add up to one of sqrt(2) times their size.
    """
    return {(rate, math.sqrt(2) * noise, *rest): n for (rate, noise, *rest), n in costs.items()}
