"""Predicting a private round's progress from curvature (Bu et al. 2024; users for examples).

A step of η times the noised average gradient lowers the loss by ηc‖G‖² - η²c²Q/2 on average.
G is the mean gradient, H the Hessian, Σ the users' gradient covariance, c the clipping factor,
z the noise multiplier, S the sensitivity, C the users per round and q the sampling rate.

The formulas assume FedSGD, equal weights, a plain server, and that clipping only shrinks G.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from fedpriv.accounting.accountants import account
from fedpriv.accounting.planning import calibrate_noise
from fedpriv.analysis.hessian import Terms
from fedpriv.errors import InputError
from fedpriv.privacy.release import Costs

_STEPS = range(-10, 11)  # the cohorts tried, as powers of √2 times the planned one


@dataclass(frozen=True, kw_only=True)
class Rounds:
    """A planned private run."""

    users: int
    users_per_round: float
    rounds: int
    noise_multiplier: float
    sensitivity: float  # of the cohort's sum, in units of the gradient

    def decelerator(self, terms: Terms) -> float:
        """Return D = z²S² tr(H) / (c²C), which the noise adds to the variance's term."""
        noise = self.noise_multiplier * self.sensitivity / terms.clipping_factor
        return noise**2 * terms.hessian_trace / self.users_per_round

    def variance(self, terms: Terms) -> float:
        """Return V, the part of Q that Poisson sampling and the noise cause."""
        unsampled = 1 - self.users_per_round / self.users
        sampling = unsampled * (terms.variance_curvature + terms.gradient_curvature)
        return (sampling + self.decelerator(terms)) / self.users_per_round

    def curvature(self, terms: Terms) -> float:
        """Return Q = GᵀHG + V."""
        return terms.gradient_curvature + self.variance(terms)

    def improvement(self, terms: Terms) -> float:
        """Return ‖G‖⁴ / 2Q, the fall of the loss in a round with the best step."""
        return terms.gradient_square**2 / (2 * self.curvature(terms))

    def best_step(self, terms: Terms) -> float:
        """Return the step size η that lowers the loss most."""
        return terms.gradient_square / (terms.clipping_factor * self.curvature(terms))

    def best_cohort_at_this_noise(self, terms: Terms) -> float:
        """Return (zS/c) √(tr(H) / GᵀHG), the cohort size with most gain per user, for small q."""
        noise = self.noise_multiplier * self.sensitivity / terms.clipping_factor
        return noise * math.sqrt(terms.hessian_trace / terms.gradient_curvature)

    def best_public_weight(self, terms: Terms, public_cohort: float) -> float:
        """Return the best weight of a clipped public update: V / (V₀ + V), V₀ = tr(HΣ) / C₀."""
        private = self.variance(terms)
        return private / (terms.variance_curvature / public_cohort + private)

    def alternatives(self, delta: float, accountant: str) -> Iterator["Rounds"]:
        """Yield runs with other cohorts, at the same ε and the same number of updates."""
        updates = self.users_per_round * self.rounds
        fast_accountant = accountant if accountant == "moments" else "rdp"
        budget = account(self.cost(self.noise_multiplier), delta, fast_accountant)
        sizes = {round(self.users_per_round * 2 ** (step / 2)) for step in _STEPS}
        for size in sorted({min(max(size, 1), self.users, math.ceil(updates)) for size in sizes}):
            other = replace(self, users_per_round=size, rounds=max(round(updates / size), 1))
            with suppress(InputError):  # no noise reaches the budget
                yield replace(other, noise_multiplier=calibrate_noise({}, other.cost, budget))

    def cost(self, noise: float) -> Costs:
        """Return what the rounds would be charged with this noise multiplier."""
        return {(self.users_per_round / self.users, noise): self.rounds}


def best_of(candidates: list[Rounds], terms: Terms) -> Rounds:
    """Return the run whose loss falls most per user update."""
    return min(candidates, key=lambda run: run.users_per_round * run.curvature(terms))
