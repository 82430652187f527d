"""Renyi accounting, from dp-accounting."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.rdp import rdp_privacy_accountant as library
from numpy.typing import NDArray

# Rounding can turn a tiny divergence negative, which the library would report as epsilon = 0.
_SMALLEST_DIVERGENCE = 1e-14


def rdp_epsilon(costs: Mapping[tuple[float, float], int], delta: float) -> float:
    """Return the best epsilon over the library's default orders."""
    total = sum(rounds * _divergences(*step) for step, rounds in costs.items())
    return float(library.compute_epsilon(library.DEFAULT_RDP_ORDERS, total, delta)[0])


def divergence(sampling_rate: float, noise_multiplier: float, order: float) -> float:
    """Return a bound on one release's divergence at one order."""
    if noise_multiplier < 1e-6:
        return math.inf
    if sampling_rate == 1:
        return order / 2 / noise_multiplier**2
    # The series for a fractional order may not converge. A higher order's divergence bounds it.
    return float(_divergences(sampling_rate, noise_multiplier, (order, math.ceil(order))).min())


@lru_cache(maxsize=256)
def _divergences(
    sampling_rate: float, noise_multiplier: float, orders: tuple[float, ...] | None = None
) -> NDArray[np.float64]:
    accountant = library.RdpAccountant(orders)
    with _without_warnings():
        accountant.compose(PoissonSampledDpEvent(sampling_rate, GaussianDpEvent(noise_multiplier)))
    divergences = np.where(np.isnan(accountant.rdp), np.inf, accountant.rdp)
    return np.maximum(divergences, _SMALLEST_DIVERGENCE)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Drop the library's warning about each order that does not converge, and is safely omitted."""
    logger, placeholder = logging.getLogger("absl"), logging.NullHandler()
    was_disabled, logger.disabled = logger.disabled, True
    logging.root.addHandler(placeholder)  # without one, absl configures the caller's logging
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
        logger.disabled = was_disabled
