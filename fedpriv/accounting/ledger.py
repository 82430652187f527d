"""The append-only record of everything that was released."""

import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from fedpriv.accounting.accountants import Guarantee, Schedule, account
from fedpriv.accounting.cap import Cap
from fedpriv.accounting.ledger_file import Charge, LedgerFile
from fedpriv.errors import InputError
from fedpriv.privacy.release import Release


class Ledger:
    """Every release made from a set of users, and the epsilon that they add up to.

    With a `path`, the file is created or continued, and a charge is on disk before `charge`
    returns. Without one the ledger lives in memory. A ledger that is created with a `cap`, as
    (epsilon, delta), keeps it for good and refuses any charge that would exceed it.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, cap: tuple[float, float] | None = None
    ) -> None:
        wanted = None if cap is None else Cap(*cap)
        self._file = None if path is None else LedgerFile(Path(path), wanted)
        self.cap = wanted if self._file is None else self._file.cap
        if wanted not in (None, self.cap):
            has = "no cap" if self.cap is None else f"the cap {self.cap}"
            raise InputError(
                f"{path} was created with {has}, and that cannot change; leave out `ledger_cap`."
            )
        self._charges: list[Charge] = []
        self._positions: dict[str, int] = {}  # by id
        self._schedule: Counter[tuple[float, ...]] = Counter()
        self._shared: Ledger | None = None
        self._catch_up()

    def __len__(self) -> int:
        self._catch_up()
        return len(self._charges)

    def __iter__(self) -> Iterator[Charge]:
        self._catch_up()
        return iter(tuple(self._charges))

    def epsilon(self, delta: float, accountant: str = "auto") -> float:
        """Return the epsilon of all releases together; infinite if any had no noise."""
        return self.guarantee(delta, accountant).epsilon

    def guarantee(self, delta: float, accountant: str = "auto") -> Guarantee:
        """Return the epsilon of all releases together, with the accountant that proved it."""
        return account(self.schedule(), delta, accountant)

    def schedule(self) -> Counter[tuple[float, ...]]:
        """Return the number of releases at each privacy cost, as the accountants take it."""
        self._catch_up()
        return self._schedule.copy()

    def charge(self, release: Release, run: str = "") -> int:
        """Record a release that is about to be computed, and return its position.

        Under a shared ledger it is the position there, so that seeded forks draw different noise.
        """
        charge = Charge(uuid.uuid4().hex, run, release)
        self.include([charge])
        return (self if self._shared is None else self._shared)._positions[charge.id]

    def include(self, charges: Iterable[Charge]) -> None:
        """Take on charges, skipping those already here.

        The cap is checked under the same lock as the write, so two processes cannot both spend
        what is left.
        """
        offered = {charge.id: charge for charge in charges}
        if self._shared is not None:
            self._shared.include(offered.values())
        with nullcontext() if self._file is None else self._file.locked():
            self._catch_up()
            new = [charge for charge in offered.values() if charge.id not in self._positions]
            self._require_own_room(Counter(charge.release.cost for charge in new))
            if self._file is None:
                self._remember(new)
            else:
                self._file.append(new)
                self._catch_up()

    def require_room(self, planned: Schedule) -> None:
        """Refuse a plan that this ledger's cap, or its shared ledger's, would cut short."""
        if self._shared is not None:
            self._shared.require_room(planned)
        self._catch_up()
        self._require_own_room(planned)

    def covers(self, other: "Ledger") -> bool:
        """Say whether every charge of the other ledger is in this one."""
        self._catch_up()
        return all(charge.id in self._positions for charge in other)

    def share_with(self, shared: "Ledger") -> None:
        """From now on charge a ledger of several runs first. It must cover this one."""
        self._shared = shared

    def _require_own_room(self, planned: Schedule) -> None:
        if self.cap is None or self.cap.admits(self._schedule + Counter(planned)):
            return
        left, needed = 1 - self.cap.used(self._schedule), self.cap.used(planned)
        wanted = "more than any cap" if needed > 1e6 else f"{needed:.1%} of it"
        raise InputError(
            f"The ledger's cap of {self.cap} refuses this: {left:.1%} of it is left, and this "
            f"needs {wanted}. Use more noise or fewer rounds."
        )

    def _catch_up(self) -> None:
        if self._file is not None:
            self._remember(self._file.unread())

    def _remember(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            self._positions[charge.id] = len(self._charges)
            self._charges.append(charge)
            self._schedule[charge.release.cost] += 1
