"""A cap on a ledger: the Renyi filter of Feldman and Zrnic (2021)."""

import math
from dataclasses import dataclass
from functools import cached_property

from fedpriv.accounting.accountants import account, format_delta, require_delta
from fedpriv.errors import InputError, require_number
from fedpriv.privacy.release import Costs

_ORDERS = (1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256)


@dataclass(frozen=True)
class Cap:
    """The most that a ledger's releases may cost together.

    Assumes: a release is made only if `admits` allows it together with all before it.
    Guarantees: (epsilon, delta) for all of them, even if each one's settings were chosen after
    seeing the others. That needs one Renyi order that is fixed beforehand, so it admits less than
    the accountants would. Half of delta is kept for releases that have an extra delta.
    """

    epsilon: float
    delta: float

    def __post_init__(self) -> None:
        require_number("ledger_cap", self.epsilon, most=1e6)
        require_delta(self.delta)
        if self._allowance(self.order) <= 0:
            raise InputError(f"`ledger_cap` {self.epsilon:g} would admit nothing; raise it.")

    def __str__(self) -> str:
        return f"ε = {self.epsilon:g} at δ = {format_delta(self.delta)}"

    @cached_property
    def order(self) -> float:
        """The order that admits the most Gaussian releases. It follows from the cap alone."""
        return max(_ORDERS, key=lambda order: self._allowance(order) / order)

    def used(self, costs: Costs) -> float:
        """Return the share of the cap that these releases take."""
        from fedpriv.accounting.rdp import divergence

        spent = math.fsum(
            n * divergence(step[0], step[1], self.order) for step, n in costs.items() if n
        )
        extra = math.fsum(n * sum(step[2:]) for step, n in costs.items())
        return max(spent / self._allowance(self.order), extra / (self.delta / 2))

    def admits(self, costs: Costs) -> bool:
        """Say whether these releases fit together."""
        return self.used(costs) <= 1

    def room_in_words(self, spent: Costs) -> str:
        """Name the largest Gaussian mechanism, such as a run of DP-FTRL, that still fits."""
        epsilon = 0.0
        if (left := 1 - self.used(spent)) > 0:
            multiplier = math.sqrt(self.used({(1.0, 1.0): 1}) / left)
            epsilon = math.floor(100 * account({(1.0, multiplier): 1}, self.delta).epsilon) / 100
        return f"one run of up to ε = {epsilon:g} at δ = {format_delta(self.delta)}"

    def _allowance(self, order: float) -> float:
        """Return the divergence that converts to the cap (Canonne, Kamath and Steinke 2020)."""
        return (
            self.epsilon - math.log1p(-1 / order) + math.log(self.delta / 2 * order) / (order - 1)
        )
