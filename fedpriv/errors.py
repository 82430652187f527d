"""The error for bad input, and the range checks that raise it."""

import math
from collections.abc import Collection
from numbers import Integral, Real


class InputError(ValueError):
    """Input that fedpriv refuses; the message names the cause and the remedy.

    Messages put setting names in backticks, which the command line shows as flags.
    """


def require_number(name: str, value: float, *, zero: bool = False, most: float = math.inf) -> None:
    """Refuse anything but a finite number above 0 (or 0 itself, with `zero`) and up to `most`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and (value >= 0 if zero else value > 0) and value <= most):
        lowest = "of at least 0" if zero else "above 0"
        highest = "" if most == math.inf else f" and at most {most:,.12g}"
        raise InputError(f"`{name}` is {value!r}; give a finite number {lowest}{highest}.")


def require_count(name: str, value: int, *, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
        raise InputError(f"`{name}` is {value!r}; give a whole number of at least {least}.")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Refuse a value that is not one of `choices`."""
    if value not in choices:
        raise InputError(f"`{name}` is {value!r}; choose one of {', '.join(choices)}.")
