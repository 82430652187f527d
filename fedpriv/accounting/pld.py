"""Accounting by privacy loss distributions, from dp-accounting."""

from collections.abc import Mapping
from functools import lru_cache, reduce

from dp_accounting.pld.privacy_loss_distribution import (
    PrivacyLossDistribution,
    from_gaussian_mechanism,
)


def pld_epsilon(costs: Mapping[tuple[float, float], int], delta: float, grid: float) -> float:
    """Return epsilon with losses rounded pessimistically, so any `grid` gives an upper bound."""
    parts = (_one_round(*step, grid).self_compose(rounds) for step, rounds in costs.items())
    return float(reduce(PrivacyLossDistribution.compose, parts).get_epsilon_for_delta(delta))


@lru_cache(maxsize=8)
def _one_round(
    sampling_rate: float, noise_multiplier: float, grid: float
) -> PrivacyLossDistribution:
    return from_gaussian_mechanism(
        noise_multiplier,
        sampling_prob=sampling_rate,
        value_discretization_interval=grid,
        pessimistic_estimate=True,
    )
