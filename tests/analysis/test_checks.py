"""The audit's statistical tests have the false-alarm rate and the power that they state."""

import math

import numpy as np
import pytest

from fedpriv.analysis import checks

TRIALS = 1000


@pytest.fixture(autouse=True)
def _visible_rates(monkeypatch):
    """Use rates that a thousand trials can measure. The tolerances are five standard errors."""
    monkeypatch.setattr(checks, "LEVEL", 0.1)
    monkeypatch.setattr(checks, "POWER", 0.8)


def noise(rng, scale):
    energies = rng.chisquare(50, 20)
    energies[3] *= scale**2
    return checks.enough_noise(energies, 50)


def reuse(rng, share):
    sums = 2 * rng.binomial(4000, [0.5 + share / 2, *[0.5] * 19]) - 4000
    return checks.fresh_noise(abs(sums).max(), 4000, 20)


def shift(rng, size):
    error = math.hypot(0.02, 0.2 * (size - 1))
    return checks.bounded_shift(rng.normal(size - 1, error), error, 0.2)


def sampling(rng, factor):
    return checks.rare_sampling(rng.binomial(5000, 0.1 * factor), 5000, 0.1)


TESTS = pytest.mark.parametrize(("run", "due"), [(noise, 1), (reuse, 0), (shift, 1), (sampling, 1)])


def alarms(run, size):
    rng = np.random.default_rng(0)
    return sum(not run(rng, size).passed for _ in range(TRIALS)) / TRIALS


@TESTS
def test_false_alarms_are_no_more_frequent_than_stated(run, due):
    assert alarms(run, due) <= 0.1 + 0.05


@TESTS
def test_the_smallest_fault_is_caught_as_often_as_stated(run, due):
    smallest = run(np.random.default_rng(1), due).smallest_fault
    assert alarms(run, smallest) == pytest.approx(0.8, abs=0.07)
