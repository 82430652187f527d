"""What a ledger of several runs adds up to, and how far that total and its cap hold."""

from dataclasses import dataclass

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.caveats import (
    RECORDED,
    common_neighbours,
    gives_privacy,
    mechanism_assumptions,
)
from fedpriv.accounting.ledger import Ledger
from fedpriv.privacy.release import ZERO_OUT

# Under these caveats a cap still bounds what the releases reveal of every user who trained.
_WITHIN_A_CAP = {"zero_out", "counted", "repeated_step", *RECORDED}
_WITHIN_A_CAP -= {"diagnostics", "partition", "test_overlap"}


@dataclass(frozen=True, kw_only=True)
class Total:
    """A shared ledger's guarantee, with everything that qualifies it."""

    releases: int
    epsilon: float
    delta: float
    accountant: str
    private: bool
    neighbours: str
    seeded: bool
    caveats: list[str]
    cap: float | None
    cap_left: float | None  # as a share
    cap_holds: bool | None  # for every user who trained, under `neighbours`
    notes: list[str]  # the caveats' sentences, and any mechanism's own assumptions

    @classmethod
    def of(cls, ledger: Ledger, delta: float, accountant: str = "auto") -> "Total":
        """Return the total of everything in the ledger."""
        spent, caveats = ledger.guarantee(delta, accountant), ledger.caveats()
        used = None if ledger.cap is None else ledger.cap.used(ledger.costs())
        return cls(
            releases=len(ledger),
            **vars(spent),
            private=gives_privacy(spent.epsilon, caveats),
            neighbours=common_neighbours(ledger),
            seeded="seeded" in caveats,
            caveats=list(caveats),
            cap=None if ledger.cap is None else ledger.cap.epsilon,
            cap_left=None if used is None else max(1 - used, 0.0),
            cap_holds=None if used is None else used <= 1 and caveats.keys() <= _WITHIN_A_CAP,
            notes=[*caveats.values(), *mechanism_assumptions(ledger)],
        )

    @property
    def guarantee(self) -> Guarantee:
        """The total's ε and δ."""
        return Guarantee(self.epsilon, self.delta, self.accountant)

    def describe_cap(self) -> str:
        """Say what the cap promises, or what the total assumes without one."""
        fixed = "The total assumes that no run's settings were chosen from earlier results"
        if self.cap is None:
            return f"{fixed}; a cap (--ledger-cap) would hold without that."
        cap = f"Its cap of ε = {self.cap:g}"
        if not self.cap_holds:
            causes = [code for code in self.caveats if code not in _WITHIN_A_CAP] or ["overspent"]
            return f"{cap} cannot be relied on ({', '.join(causes)}). {fixed}."
        limits = []
        if self.neighbours == ZERO_OUT:
            limits.append("only for zeroing a user's updates")
        if "public" in self.caveats:
            limits.append("not for anyone in any run's public data")
        but = f", but {', and '.join(limits)}" if limits else ""
        return f"{fixed}. {cap} holds either way{but}."
