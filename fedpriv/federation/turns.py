"""One answer of a device, as its owner and their policy see it."""

from dataclasses import dataclass
from typing import Any, Protocol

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


class Owner(Protocol):
    """The side of a device that the server never sees."""

    def sizes(self, task: str, /) -> list[int]:
        """Return the lengths of the tensors that it would train, without reading its data."""

    def admit(self, ftrl: dict[str, Any], fingerprint: str, /) -> None:
        """Durably record an answer to a step of DP-FTRL, or raise if it would break the limits."""

    def tell(self, text: str, /) -> None:
        """Write to the device's own log."""


class TurnLimits(Protocol):
    """The owner's policy, with the record that it counts in."""

    def check_terms(self, terms: Terms) -> None:
        """Raise if no turn is allowed on these terms, whatever turns were taken before."""

    def check(self, turn: Turn) -> None:
        """Raise if the turn is forbidden."""

    def record(self, turn: Turn) -> None:
        """Durably note the turn."""
