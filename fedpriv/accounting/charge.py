"""A line of a ledger: a release, and what its ε does and does not cover."""

from dataclasses import dataclass

from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.registry import MECHANISMS
from fedpriv.privacy.release import Release


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What the run behind a charge gave away without noise, and whom it trusted.

    Users are put into groups by a fixed hash of their id, so equal shares mean the same people.
    """

    held_out: float = 0.0  # the share of users who were scored exactly, validation users included
    public_users: float = 0.0  # the share of users who were treated as public
    test_data: str | None = None  # one hash of all its test users, who were scored exactly
    counted: tuple[str, ...] = ()  # the settings that were counted in the data, such as "users"
    caveats: tuple[str, ...] = ()  # further codes of `accounting.caveats`


@dataclass(frozen=True)
class Charge:
    """A release, with an id that follows it into other ledgers and the run that made it."""

    id: str
    run: str
    release: Release
    scope: Scope | None = None  # None if it was not recorded

    @property
    def mechanism(self) -> type[Mechanism]:
        """The mechanism that made the release, and that says what its cost means."""
        return MECHANISMS[self.release.mechanism]
