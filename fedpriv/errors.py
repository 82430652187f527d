"""The error and the warning for bad input, and the range checks that raise the error."""

import math
import os
import re
import warnings
from collections.abc import Collection
from numbers import Integral, Number, Real

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # but for tabs and line breaks
_MOST_SHOWN = 200  # characters of a value


class InputError(ValueError):
    """Input that fedpriv refuses; the message names the cause and the remedy.

    Messages put setting names in backticks, which the command line shows as flags.
    """


class InputWarning(UserWarning):
    """Input that fedpriv accepts, but that may not do what the user meant."""


def warn(message: str) -> None:
    """Warn about doubtful input. The command line shows each message once, even with --quiet.

    A warning is never stored in a run folder. As in errors, setting names go in backticks.
    """
    warnings.warn(message, InputWarning, stacklevel=2)


def printable(text: str) -> str:
    """Return text that is safe on a terminal: control characters become escapes such as \\x1b."""
    return _CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def shown(value: object) -> str:
    """Return a value for a message. A collection may hold users' rows, so only its type is told."""
    if value is None or isinstance(value, Number | os.PathLike):
        return repr(value)
    if isinstance(value, str):
        return repr(value if len(value) <= _MOST_SHOWN else value[:_MOST_SHOWN] + "…")
    return f"of type {type(value).__name__}"


def require_number(name: str, value: float, *, zero: bool = False, most: float = math.inf) -> None:
    """Refuse anything but a finite number above 0 (or 0 itself, with `zero`) and up to `most`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and (value >= 0 if zero else value > 0) and value <= most):
        lowest = "of at least 0" if zero else "above 0"
        highest = "" if most == math.inf else f" and at most {most:,.12g}"
        raise InputError(f"`{name}` is {shown(value)}; give a finite number {lowest}{highest}.")


def require_count(name: str, value: int, *, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
        raise InputError(f"`{name}` is {shown(value)}; give a whole number of at least {least}.")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Refuse a value that is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"`{name}` is {shown(value)}; choose one of {', '.join(choices)}.")
