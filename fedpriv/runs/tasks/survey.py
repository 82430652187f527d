"""What every family's answer to `fedpriv data` has in common. None of it is private."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedpriv.data.store import Tally
from fedpriv.labelled_lines import Row

_PERCENTILES = (0, 10, 25, 50, 75, 90, 99, 100)
_NAMES = {"0": "least", "50": "median", "100": "most"}


class Survey(NamedTuple):
    """Exact facts about some data, for a program and for a person."""

    facts: dict[str, Any]
    lines: list[str]


def reading_facts(tally: Tally) -> dict[str, Any]:
    """Return how the files were read, and which rows were skipped."""
    return {"detected": tally.detected, "rows": tally.rows, "skipped": tally.skipped}


def reading_rows(facts: Mapping[str, Any]) -> list[Row]:
    """Return those facts and the number of users as labelled lines."""
    return [
        *(("Read", f"{count:,} × {kind}") for kind, count in facts["detected"].items()),
        ("Rows", f"{facts['rows']:,}"),
        *(("  skipped", f"{count:,} {reason}") for reason, count in facts["skipped"].items()),
        ("Users", f"{facts['users']:,}"),
    ]


def spread(amounts: ArrayLike) -> dict[str, int]:
    """Return percentiles of the users' amounts of something."""
    found = np.percentile(np.asarray(amounts), _PERCENTILES, method="nearest")
    return dict(zip(map(str, _PERCENTILES), map(int, found), strict=True))


def describe_spread(percentiles: Mapping[str, int]) -> str:
    """Return percentiles as a phrase."""
    return ", ".join(f"{_NAMES.get(p, p + '%')} {n:,}" for p, n in percentiles.items())
