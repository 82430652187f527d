"""What a search is given, and what it finds."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fedpriv.runs.config.settings import Settings
from fedpriv.sweeps.plan import Values


@dataclass(frozen=True)
class Found:
    """The settings that a search chose."""

    values: Values
    # Each knob beyond whose chosen value nothing was tried, with "higher", "lower" or both.
    edges: dict[str, list[str]] = field(default_factory=dict)


Measure = Callable[[Values], float]  # runs a trial; higher is better, and -inf has diverged
Search = Callable[[Settings, Values, int, Measure], Found]  # from a start, with so many trials
