"""The append-only record of everything that was released."""

import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from fedpriv.accounting.accountants import Guarantee, account
from fedpriv.accounting.cap import Cap
from fedpriv.accounting.caveats import find_caveats
from fedpriv.accounting.charge import Charge, Scope
from fedpriv.accounting.ledger_file import LedgerFile
from fedpriv.accounting.pricing import Pricing, require_known
from fedpriv.errors import InputError
from fedpriv.privacy.release import Costs, Release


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
        self._costs: Counter[tuple[float, ...]] = Counter()
        self._pricing = Pricing()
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
        return account(self.costs(), delta, accountant)

    def caveats(self) -> dict[str, str]:
        """Return what qualifies that epsilon, as a sentence for each code, such as "seeded"."""
        return find_caveats(list(self))

    def costs(self) -> Counter[tuple[float, ...]]:
        """Return the number of releases at each privacy cost, as the accountants take it."""
        self._catch_up()
        return self._costs.copy()

    schedule = costs  # its name in the first release

    def charge(self, release: Release, run: str = "", scope: Scope | None = None) -> int:
        """Record a release that is about to be computed, and return its position.

        Under a shared ledger it is the position there, so that seeded forks draw different noise.
        """
        charge = Charge(uuid.uuid4().hex, run, release, scope or Scope())
        self.include([charge])
        return (self if self._shared is None else self._shared)._positions[charge.id]

    def include(self, charges: Iterable[Charge]) -> None:
        """Take on charges, skipping those already here.

        The checks are made under the same lock as the write, so two processes can neither both
        spend what is left of a cap nor both take the same step of a mechanism.
        """
        offered = list({charge.id: charge for charge in charges}.values())
        if self._shared is not None:
            self._require_acceptable(self._not_here(offered))  # or only the shared one would pay
            self._shared.include(offered)
        with self._locked():
            new = self._not_here(offered)
            self._require_acceptable(new)
            self._append(new)

    def require_room(self, planned: Costs) -> None:
        """Refuse a plan that this ledger's cap, or its shared ledger's, would cut short."""
        if self._shared is not None:
            self._shared.require_room(planned)
        self._catch_up()
        self._require_own_room(planned)

    def covers(self, other: "Ledger") -> bool:
        """Say whether every charge of the other ledger is in this one."""
        self._catch_up()
        return all(charge.id in self._positions for charge in other)

    def share_with(self, shared: "Ledger", run: str | None = None) -> None:
        """From now on charge a ledger of several runs first. It must cover this one.

        Whatever else `run` has been charged there is taken on here: this ledger is then an older
        copy, as from a backup, and those releases were made all the same.
        """
        self._shared = shared
        with self._locked():
            if lost := self._not_here(charge for charge in shared if charge.run == run):
                self._append(lost)

    def _locked(self) -> AbstractContextManager[None]:
        return nullcontext() if self._file is None else self._file.locked()

    def _not_here(self, charges: Iterable[Charge]) -> list[Charge]:
        self._catch_up()
        return [charge for charge in charges if charge.id not in self._positions]

    def _append(self, charges: list[Charge]) -> None:
        if self._file is None:
            self._remember(charges)
        else:
            self._file.append(charges)
            self._catch_up()

    def _require_acceptable(self, new: list[Charge]) -> None:
        trial, costs = self._pricing.copy(), []
        for charge in new:
            require_known(charge.release)
            if trial.strays(charge.release):
                raise InputError(
                    f"This step of {charge.mechanism.title} does not follow from those in the "
                    "ledger: it has other constants, or the step that paid for it is missing. "
                    "Restore the run's files from a copy."
                )
            costs.append(trial.add(charge.release))
            if self._pricing.repeats(charge.release):
                raise InputError(
                    f"The ledger already holds this step of {charge.mechanism.title}, from another "
                    "copy of the same run, and a mechanism takes each step once. Stop the other "
                    "copy, and `resume` this one with its shared `ledger`: it then begins a new "
                    "mechanism."
                )
        self._require_own_room(_without_prepaid(costs))

    def _require_own_room(self, planned: Costs) -> None:
        planned = +Counter(planned)
        if self.cap is None or not planned or self.cap.admits(self._costs + planned):
            return
        left, needed = max(1 - self.cap.used(self._costs), 0), self.cap.used(planned)
        wanted = "more than any cap" if needed > 1e6 else f"{needed:.1%} of it"
        raise InputError(
            f"The ledger's cap of {self.cap} refuses this: {left:.1%} of it is left, and this "
            f"needs {wanted}. Lower `epsilon`, or use more noise."
        )

    def _catch_up(self) -> None:
        if self._file is not None:
            self._remember(self._file.unread())

    def _remember(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            self._positions[charge.id] = len(self._charges)
            self._charges.append(charge)
            self._costs.update(_without_prepaid([self._pricing.add(charge.release)]))


def _without_prepaid(costs: Iterable[tuple[float, ...]]) -> Counter[tuple[float, ...]]:
    return Counter(cost for cost in costs if cost[0] > 0)
