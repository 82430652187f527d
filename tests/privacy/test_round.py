import dataclasses
import itertools

import numpy as np
import pytest

from fedpriv.errors import InputError
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import (
    ClippedDenominator,
    ExactAverage,
    FixedDenominator,
    choose_estimator,
)
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from tests.serving import open_round

FIXED, CLIPPED = FixedDenominator(100), ClippedDenominator(90)


def parameters(estimator=FIXED, noise_multiplier=0.0, mode="flat", seed=0, sampling_rate=0.1):
    return RoundParameters(
        sampling_rate=sampling_rate,
        noise_multiplier=noise_multiplier,
        clipping=Clipping(2.0, mode),
        estimator=estimator,
        randomness=Randomness(seed),
    )


def estimate(chosen, users):
    private = open_round(chosen, lambda _: 0, 100, [2, 1])
    for update, weight in users:
        private.sum.add(np.array(update, dtype=float), weight)
    return private.finish()


def test_noise_follows_each_estimators_sensitivity():
    assert parameters(FIXED, 1.5).noise_std == pytest.approx(1.5 * 2 / 10)
    assert parameters(CLIPPED, 1.5).noise_std == pytest.approx(1.5 * 2 * 2 / 9)


def test_the_estimators_divide_as_the_paper_says():
    user = ([1, 0, 0], 1)
    assert estimate(parameters(FIXED), [user] * 20)[0] == pytest.approx(20 / 10)
    assert estimate(parameters(CLIPPED), [user] * 20)[0] == pytest.approx(20 / 20)
    assert estimate(parameters(CLIPPED), [user] * 3)[0] == pytest.approx(3 / 9)


@pytest.mark.parametrize("mode", ["flat", "per-layer"])
@pytest.mark.parametrize("estimator", [FIXED, CLIPPED])
def test_one_user_moves_the_estimate_by_nearly_the_sensitivity_and_never_more(estimator, mode):
    chosen = parameters(estimator, mode=mode)
    big, opposite = [1e9, 0, 1e9], [-1e9, 0, -1e9]
    updates = [big, opposite, [0, 0, 0], [0.1, 0.2, 0], [np.nan, 1e6, 0]]
    moves = []
    for size, crowd_weight in itertools.product([0, 1, 8, 9, 10, 90], [0.1, 1]):
        crowd = [(big, crowd_weight)] * size
        for user in itertools.product(updates, [0.01, 1, 1e9]):
            moves.append(np.linalg.norm(estimate(chosen, [*crowd, user]) - estimate(chosen, crowd)))
    sensitivity = estimator.sensitivity(0.1, 2.0)
    assert 0.89 * sensitivity < max(moves) <= sensitivity


def test_a_round_is_charged_before_it_samples():
    def full_disk(release):
        raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        open_round(parameters(), full_disk, 100, [3])


def test_the_charge_describes_the_noise_that_is_added():
    charged = []
    private = open_round(parameters(CLIPPED, 3.0), lambda r: charged.append(r) or 0, 100, [200_000])
    average, (release,) = private.finish(), charged
    assert (release.sampling_rate, release.noise_multiplier, release.seeded) == (0.1, 3.0, True)
    assert average.dtype == np.float32
    assert average.std() == pytest.approx(release.noise_std, rel=0.008)


def test_a_round_releases_only_once():
    private = open_round(parameters(noise_multiplier=1), lambda _: 0, 100, [3])
    private.finish()
    with pytest.raises(RuntimeError, match="new charge"):
        private.finish()


@pytest.mark.parametrize(("seed", "second_index"), [(0, 1), (None, 0)])
def test_no_two_rounds_share_a_cohort_or_noise(seed, second_index):
    chosen = parameters(noise_multiplier=1, seed=seed)
    first = open_round(chosen, lambda _: 0, 1000, [3])
    second = open_round(chosen, lambda _: second_index, 1000, [3])
    assert first.cohort.tolist() != second.cohort.tolist()
    assert not np.any(first.finish() == second.finish())


@pytest.mark.parametrize(
    "change",
    [
        {"sampling_rate": 0},
        {"sampling_rate": 1.1},
        {"noise_multiplier": -1},
        {"noise_multiplier": 1e-60},
    ],
)
def test_bad_constants_are_refused_by_name(change):
    with pytest.raises(InputError, match=next(iter(change))):
        parameters(**change)


def test_estimators_are_chosen_by_name_with_their_public_weights():
    assert choose_estimator("fixed", 100, 5) == FIXED
    assert choose_estimator("clipped", 100, None) == choose_estimator("clipped", 7, 90) == CLIPPED
    for arguments in (("mean", 1, 1), ("fixed", 0, 1), ("clipped", 1, -1)):
        with pytest.raises(InputError):
            choose_estimator(*arguments)
    exact = parameters(choose_estimator("exact", 100, None))
    assert estimate(exact, [([1, 0, 0], 0.25)] * 2).tolist() == [1, 0, 0]
    assert (estimate(exact, []).tolist(), exact.noise_std) == ([0, 0, 0], 0)


@pytest.mark.parametrize(
    "change",
    [
        {"sampling": "fixed"},
        {"estimator": ExactAverage()},
        {"clipping": Clipping(1, "none")},
        {"noise_multiplier": -1},
        {"sampling": "some", "noise_multiplier": 0},
    ],
)
def test_the_mechanism_itself_refuses_what_it_cannot_account_for(change):
    with pytest.raises(InputError, match=f"`{next(iter(change))}` (is|fixed|exact|none)"):
        dataclasses.replace(parameters(noise_multiplier=1), **change)


def test_a_round_costs_its_rate_and_noise_and_no_extra_delta():
    assert parameters(noise_multiplier=2).release.cost == (0.1, 2)


@pytest.mark.parametrize(("rate", "size"), [(0.1, 10), (0.001, 1)])
def test_a_baselines_cohort_has_a_fixed_size(rate, size):
    fixed = dataclasses.replace(parameters(sampling_rate=rate), sampling="fixed")
    assert {len(set(open_round(fixed, lambda _, n=n: n, 100, [1]).cohort)) for n in range(9)} == {
        size
    }
