"""The noised count of the updates that arrived, which shares the round's charge."""

import itertools

import numpy as np
import pytest

from fedpriv.errors import InputError
from fedpriv.privacy.adaptive import QuantileTracker
from fedpriv.privacy.arrivals import ArrivalCount
from fedpriv.privacy.banded import BandedNoise
from fedpriv.privacy.blt import DpFtrl
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import ClippedDenominator, FixedDenominator
from fedpriv.privacy.mechanism import Candidates, RunSize, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.poisson import PoissonSampling
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.round import Round
from fedpriv.runs.engine.arrivals import ArrivalWatch

SHARE = 0.2
MECHANISMS = [
    PoissonSampling(),
    BandedNoise(bands=3, coefficients=[1, 0.5, 0.375]),
    DpFtrl(min_separation=2, max_participations=3),
]
CANDIDATES = Candidates(count=100, users_per_round=10, keys=np.arange(100, dtype=np.uint64))


def parameters(seed=0, **changes):
    chosen = {
        "noise_multiplier": 1.0,
        "clipping": Clipping(2.0, "flat"),
        "estimator": FixedDenominator(100),
        "arrivals": ArrivalCount(SHARE),
    }
    return RoundParameters(sampling_rate=0.1, randomness=Randomness(seed), **chosen | changes)


def released(chosen, users, mechanism=MECHANISMS[0], steps=1):
    secrets = Secrets(id="m")
    for step in range(steps):
        private = Round(mechanism, chosen, lambda _, step=step: step, CANDIDATES, [2, 1], secrets)
    for update, weight in users:
        private.sum.add(np.array(update, dtype=float), weight)
    return private.finish().astype(float), private.noised_updates


@pytest.mark.parametrize("mode", ["flat", "per-layer"])
@pytest.mark.parametrize(
    "changes", [{}, {"estimator": ClippedDenominator(90)}, {"exact_noise": True}]
)
def test_one_user_moves_the_update_and_the_count_together_by_no_more_than_is_charged(changes, mode):
    chosen = parameters(clipping=Clipping(2.0, mode), **changes)
    big, opposite, moves = [1e9, 0, 1e9], [-1e9, 0, -1e9], []
    for size, update, weight in itertools.product(
        [0, 9, 90], [big, opposite, [0, 0, 0], [np.nan, 0, 0]], [0, 1, 1e9]
    ):
        crowd = [(big, 1)] * size
        (before, few), (after, more) = (
            released(chosen, users) for users in (crowd, [*crowd, (update, weight)])
        )
        # Both are in units of their noise, of which the multiplier 1 allows one.
        update_move = np.linalg.norm(after - before) / chosen.noise_std
        moves.append(np.hypot(update_move, (more - few) * SHARE))
    assert 0.85 < max(moves) <= 1 + 1e-6


@pytest.mark.parametrize(
    ("mechanism", "changes", "multiplier"),
    [
        *((mechanism, {}, 3.0) for mechanism in MECHANISMS),
        (MECHANISMS[0], {"estimator": ClippedDenominator(90)}, 3.0),
        (
            MECHANISMS[0],
            {
                "clipping": Clipping(2.0, "adaptive"),
                "tracker": QuantileTracker(quantile=0.5, count_noise_std=2.5, users_per_round=10),
            },
            3.75,  # (3^-2 - 5^-2)^-1/2
        ),
    ],
)
def test_the_count_gets_the_noise_of_one_more_coordinate(mechanism, changes, multiplier):
    for seed in range(5):
        counting = parameters(seed, noise_multiplier=3.0, **changes)
        _, count = released(counting, [([0, 0, 0], 1)] * 7, mechanism, steps=3)
        plain, secrets = (
            parameters(seed, noise_multiplier=3.0, arrivals=None, **changes),
            Secrets(id="m"),
        )
        for step in range(3):
            longer = Round(mechanism, plain, lambda _, step=step: step, CANDIDATES, [4], secrets)
        noise = longer.finish()[-1] / plain.noise_std * multiplier / SHARE
        assert count == round(7 + noise)
        assert counting.release == plain.release


@pytest.mark.parametrize(("cohort", "share"), [(3, 0.2), (500, 0.05), (10**6, 0.01)])
def test_the_share_follows_from_public_numbers(cohort, share):
    assert ArrivalCount.for_run(cohort, 1.0).share == share


def rounds_until_stopped(mechanism, cohort, arriving, seed, most=300):
    """`arriving` gives each round's share of the cohort."""
    random, secrets = np.random.default_rng(seed), Secrets(id="m")
    watch, noise_std = ArrivalWatch(mechanism, cohort), 1 / ArrivalCount.for_run(cohort, 1).share
    for secrets.step in range(most):
        noise = mechanism.correlate(random.normal(0, noise_std, 1), secrets)[0]
        watch.add(round(random.poisson(arriving(secrets.step) * cohort) + noise), noise_std)
        try:
            watch.require_updates()
        except InputError:
            return secrets.step + 1
    return None


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_run_stops_soon_after_its_updates_do_and_never_while_they_come(mechanism):
    for seed in range(3):
        assert 2 <= rounds_until_stopped(mechanism, 500, lambda _: 0, seed) <= 3
        assert 52 <= rounds_until_stopped(mechanism, 500, lambda step: step < 50, seed) <= 54
        for cohort in (3, 50, 500):
            assert rounds_until_stopped(mechanism, cohort, lambda _: 0.5, seed) is None


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_error_of_a_total_is_that_of_the_mechanisms_own_noise(mechanism):
    random, secrets, noises = np.random.default_rng(0), Secrets(id="m"), []
    watch = ArrivalWatch(mechanism, 100)
    for secrets.step in range(700):
        noises.append(mechanism.correlate(random.normal(0, 3, 4000), secrets))
        watch.add(0, 3)
    measured = np.cumsum(noises[::-1], axis=0).std(axis=1)
    assert watch.errors_of_totals()[:100] == pytest.approx(measured[:100], rel=0.06)
    assert (watch.errors_of_totals() > 0.94 * measured).all()


def test_masked_zeros_from_everyone_stop_a_run_early_though_each_count_is_very_noisy():
    mechanism, noise_std = DpFtrl.for_run(RunSize(1114, 120, 100), {}), 28
    random, secrets = np.random.default_rng(0), Secrets(id="m")
    watch = ArrivalWatch(mechanism, 120)
    for secrets.step in range(12):
        noise = mechanism.correlate(random.normal(0, noise_std, 1), secrets)[0]
        watch.add(round(noise), noise_std, uploads=120)
    with pytest.raises(InputError, match=r"learning nothing.*training_seconds"):
        watch.require_updates()
