import math
from functools import partial

import numpy as np
import pytest
from scipy import stats

from fedpriv import InputError, Ledger
from fedpriv.privacy.adaptive import QuantileTracker
from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.privacy.estimators import FixedDenominator
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from tests.serving import open_round


def parameters(users=100, noise_multiplier=1.0, clip_norm=0.1, quantile=0.5):
    return RoundParameters(
        sampling_rate=1.0,
        noise_multiplier=noise_multiplier,
        clipping=Clipping(clip_norm, "adaptive"),
        estimator=FixedDenominator(users),
        tracker=QuantileTracker(
            quantile=quantile, count_noise_std=users / 20, users_per_round=users
        ),
        randomness=Randomness(0),
    )


def run(current, norms, rounds, size=1):
    """Return each round's released average, and the ledger."""
    ledger, averages = Ledger(), []
    for _ in range(rounds):
        one = open_round(current, ledger.charge, len(norms), [size])
        for norm in norms:
            one.sum.add(np.full(size, norm / math.sqrt(size)), 1.0)
        averages.append(one.finish())
        current = one.next_parameters
    return averages, ledger


def bounds(ledger):
    return np.array([charge.release.clip_norm for charge in ledger])


def test_the_update_gets_more_noise_than_the_ledger_is_charged_for():
    release = parameters().release
    assert release.noise_multiplier == 1.0
    assert release.noise_std == pytest.approx(1.00504 * 0.1 / 100, rel=1e-5)


def test_a_count_that_costs_everything_is_explained():
    with pytest.raises(InputError, match="clip_count_noise"):
        parameters(users=10, noise_multiplier=1.1)


@pytest.mark.parametrize(("quantile", "expected"), [(0.5, 1.0), (0.8, 1.6)])
def test_the_bound_finds_the_quantile(quantile, expected):
    _, ledger = run(parameters(quantile=quantile), np.linspace(0, 2, 100), 130)
    assert bounds(ledger)[:2] == pytest.approx([0.1, 0.1 * math.exp(0.2 * (quantile - 0.05))], 0.05)
    assert bounds(ledger)[-20:].mean() == pytest.approx(expected, rel=0.06)


def test_each_rounds_noise_and_clipping_use_the_bound_that_was_charged():
    averages, ledger = run(parameters(users=20), [1.0] * 20, 4, size=100_000)
    assert np.all(np.diff(bounds(ledger)) > 0.005)
    for average, bound in zip(averages, bounds(ledger), strict=True):
        assert average.std() == pytest.approx(bound / 20 / math.sqrt(1 - 1 / 4), rel=0.012)
    averages, ledger = run(parameters(users=20, noise_multiplier=0), [1.0] * 20, 4)
    assert np.concatenate(averages) == pytest.approx(bounds(ledger), rel=1e-5)


def test_the_count_is_noised_at_its_scale_even_if_nobody_answers():
    _, ledger = run(parameters(), [], 2500)
    noise = np.diff(np.log(bounds(ledger))) / -0.2 * 100
    assert stats.kstest(noise / 5, "norm").pvalue > 1e-6
    assert noise.std() == pytest.approx(5, rel=0.07)


@pytest.mark.parametrize(("norm", "vote"), [(0, 0.5), (0.9, 0.5), (1e30, -0.5), (math.nan, 0)])
@pytest.mark.parametrize("weight", [0, 1, 1e9])
def test_one_user_moves_the_count_by_at_most_a_half(norm, vote, weight):
    total = ClippedSum(Clipping(1.0, "adaptive"), [1])
    total.add(np.array([float(norm)]), weight)
    assert total.votes == vote


@pytest.mark.parametrize(("votes", "factor"), [(20, -0.04), (-50, 0.1), (1e9, -0.3), (-1e9, 0.3)])
def test_the_step_by_hand_and_its_limits(votes, factor):
    tracker = QuantileTracker(quantile=0.5, count_noise_std=1e-9, users_per_round=100)
    step = partial(tracker.next_clip_norm, votes=votes, stream=Randomness(0).stream("", 0))
    assert step(2.0) == pytest.approx(2 * math.exp(factor), rel=1e-5)
    assert (step(1e-20), step(1e20)) == (1e-10, 1e10)


@pytest.mark.parametrize("change", [{"quantile": 1.5}, {"count_noise_std": 0}])
def test_a_bad_tracker_is_refused(change):
    with pytest.raises(InputError):
        QuantileTracker(**{"quantile": 0.5, "count_noise_std": 1, "users_per_round": 9} | change)
