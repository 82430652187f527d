"""How a fleet's requests are spread out, and what fits. All of it follows from public numbers."""

import math
from collections.abc import Iterator

_SECONDS_A_TURN = 0.06  # of the server's time, with the default model on two cores
_SERVER_BYTES_A_SECOND = 30e6  # of updates that it takes in
_PHONE_BYTES_A_SECOND = 125_000  # 1 Mbit/s
_SPREAD_SHARE = 2 / 3  # of a round; the rest is for the last devices to train and upload
_OVERFLOW = 1e-18  # the chance that a cohort is longer than the notice's list
MOST_SUPERNODES = 100  # that are connected at once


def poll_seconds(enrolled: int) -> float:
    """Return how long a device waits between looks at the notice, when a change may be near."""
    return min(max(enrolled / 200, 1.0), 60.0)


def hello_seconds(enrolled: int) -> float:
    """Return how often a device says that it is online."""
    return max(enrolled / 20, 20.0)


def spread_seconds(cohort: float, parameters: int, deadline: float) -> int:
    """Return the time over which a round's turns begin. It keeps the server at most half busy."""
    return int(min(2.5 * _server_seconds(cohort, parameters), _SPREAD_SHARE * deadline))


def most_wanted(enrolled: int, mean: float) -> int:
    """Return the length of the notice's list, for cohorts of this expected size."""
    log_odds = -math.log(_OVERFLOW)
    bernstein = mean + log_odds / 3 + math.sqrt(log_odds**2 / 9 + 2 * mean * log_odds)
    return min(math.ceil(bernstein), enrolled)


def misfits(
    enrolled: int, cohort: float, parameters: int, deadline: float, fixed_wait: float = 0.0
) -> Iterator[str]:
    """Yield each reason for which a round of this length is likely to lose updates.

    `fixed_wait` is the time that each device lets pass before it uploads.
    """
    before_upload = spread_seconds(cohort, parameters, deadline) + fixed_wait
    needs = {
        f"this server needs about that long for {cohort:,.0f} updates of this model": (
            _server_seconds(cohort, parameters) / _SPREAD_SHARE
        ),
        f"each of {enrolled:,} devices looks for a round only so often": (
            poll_seconds(enrolled) / _SPREAD_SHARE
        ),
        "a device needs that long to fetch this model and to upload its update at 1 Mbit/s": (
            8 * parameters / _PHONE_BYTES_A_SECOND + before_upload
        ),
    }
    for reason, seconds in needs.items():
        if seconds > deadline:
            yield (
                f"A `deadline` of {deadline:g} seconds is likely to lose updates, and their rounds "
                f"are charged all the same. Give at least {math.ceil(seconds):,}: {reason}."
            )


def _server_seconds(cohort: float, parameters: int) -> float:
    return cohort * (_SECONDS_A_TURN + 4 * parameters / _SERVER_BYTES_A_SECOND)
