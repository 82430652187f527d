"""One answer of a device, as its owner's policy sees it."""

from dataclasses import dataclass
from typing import Protocol

from fedpriv.errors import InputError


class ForbiddenError(InputError):
    """The owner's policy does not allow what the server asks."""


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The protection that a server offers."""

    clip_norm: float | None  # None without clipping
    noise_multiplier: float | None  # as the server declares it; None if it does not


@dataclass(frozen=True, kw_only=True)
class Turn(Terms):
    """An update that a device is about to send."""

    round: str
    call: str | None  # its id on the server's notice, if the server posts one
    values: int  # how many numbers the update has
    fingerprint: str  # of the question and the answer; empty until there is an answer


class TurnLimits(Protocol):
    """The owner's policy, with the record that it counts in."""

    def check_terms(self, terms: Terms) -> None:
        """Raise if no turn is allowed on these terms, whatever turns were taken before."""

    def check(self, turn: Turn) -> None:
        """Raise if the turn is forbidden."""

    def record(self, turn: Turn) -> None:
        """Durably note the turn."""
