"""A device's own policy, which no message can loosen, and its record of what it has sent."""

import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from fedpriv.errors import require_count, require_number
from fedpriv.federation.turns import ForbiddenError, Terms, Turn
from fedpriv.runs.store.documents import read_document, write_document

_DAY = 86_400  # seconds


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The content of a device's policy.json. None sets no limit."""

    FORMAT: ClassVar[str] = "fedpriv-device-policy"
    largest_clip_norm: float | None = None
    least_noise_multiplier: float | None = None
    most_turns_a_day: int | None = None
    most_turns: int | None = None

    def __post_init__(self) -> None:
        for name in ("largest_clip_norm", "least_noise_multiplier"):
            if (value := getattr(self, name)) is not None:
                require_number(name, value)
        for name in ("most_turns_a_day", "most_turns"):
            if (value := getattr(self, name)) is not None:
                require_count(name, value, least=0)

    def refusal_of_terms(self, turn: Terms) -> str | None:
        """Return the limit that any turn on these terms would break."""
        largest, least = self.largest_clip_norm, self.least_noise_multiplier
        if (largest or least) and turn.clip_norm is None:
            return "allows no update without clipping"
        # These comparisons are false of NaN too.
        if largest and not (turn.clip_norm or 0) <= largest:
            return (
                f"allows a clip norm of at most {largest:g}, and the server's is {turn.clip_norm:g}"
            )
        if least and not (turn.noise_multiplier or 0) >= least:
            declared = "none" if turn.noise_multiplier is None else f"{turn.noise_multiplier:g}"
            return f"needs a noise multiplier of at least {least:g}, and the server's is {declared}"
        return None

    def refusal_of_count(self, earlier: list[float], now: float) -> str | None:
        """Return the limit that one more turn would break, given the times of all earlier ones."""
        if self.most_turns is not None and len(earlier) >= self.most_turns:
            return f"allows {self.most_turns:,} turns in all, which it has taken"
        # Turns that lie ahead of a clock that was set back count as today's.
        today = sum(moment > now - _DAY for moment in earlier)
        if self.most_turns_a_day is not None and today >= self.most_turns_a_day:
            return f"allows {self.most_turns_a_day:,} turns in 24 hours, which it has taken"
        return None


@dataclass(frozen=True, kw_only=True)
class Sent:
    """One update that has left the device, or was about to."""

    time: float  # by this device's own clock, which the server cannot set
    turn: Turn
    accepted: bool | None = None  # None until the server has said, which an earlier one never does


@dataclass(frozen=True)
class _Record:
    FORMAT: ClassVar[str] = "fedpriv-sent"
    updates: list[Sent] = field(default_factory=list)


class Journal:
    """Both files are read anew each time, so the owner's change holds from the next turn on."""

    def __init__(self, policy: Path, record: Path) -> None:
        self._policy, self._record, self._lock = policy, record, threading.Lock()

    def policy(self) -> Policy:
        """Return the owner's limits."""
        if not self._policy.exists():
            return Policy()
        return read_document(self._policy, Policy, "Delete it, and run 'fedpriv deploy policy'.")

    def set_policy(self, policy: Policy) -> None:
        """Replace the owner's limits."""
        write_document(self._policy, policy)

    def sent(self) -> list[Sent]:
        """Return every update so far, the oldest first."""
        if not self._record.exists():
            return []
        return read_document(self._record, _Record, "Restore it from a copy.").updates

    def check_terms(self, terms: Terms) -> None:
        """Raise if the policy forbids these terms. That depends on no turn that was taken."""
        _raise_any(self.policy().refusal_of_terms(terms))

    def check(self, turn: Turn) -> None:
        """Raise if the policy forbids a turn. The latest one again is no further turn."""
        self.check_terms(turn)
        if not _repeats_the_latest(turn, sent := self.sent()):
            _raise_any(self.policy().refusal_of_count([one.time for one in sent], time.time()))

    def record(self, turn: Turn) -> None:
        """Durably note an update, before it is sent."""
        with self._lock:
            sent = self.sent()
            if not _repeats_the_latest(turn, sent):
                self._write([*sent, Sent(time=time.time(), turn=turn)])

    def settle(self, call: str, *, accepted: bool) -> Turn | None:
        """Note the server's receipt, and return the turn if that was news."""
        with self._lock:
            sent = self.sent()
            open_ones = [one for one in sent if one.turn.call == call and one.accepted is None]
            if not open_ones:
                return None
            self._write(
                [replace(one, accepted=accepted) if one in open_ones else one for one in sent]
            )
        return open_ones[-1].turn

    def _write(self, sent: list[Sent]) -> None:
        write_document(self._record, _Record(sent), secret=True)


def _repeats_the_latest(turn: Turn, sent: list[Sent]) -> bool:
    return bool(sent) and turn in (sent[-1].turn, replace(sent[-1].turn, fingerprint=""))


def _raise_any(refusal: str | None) -> None:
    if refusal:
        raise ForbiddenError(f"This device's policy {refusal}.")
