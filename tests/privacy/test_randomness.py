"""Statistical checks are seeded; each bound would wrongly fail about one seed in a million."""

import random

import numpy as np
import pytest
import torch
from scipy import stats

from fedpriv.privacy import noise
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.randomness import Randomness, Stream
from fedpriv.privacy.sampling import poisson_sample


def test_the_stream_is_aes_256_in_counter_mode():
    # AES-256 of the zero block under the zero key, a standard known answer.
    assert Stream(bytes(32)).words(2).tobytes().hex() == "dc95c078a2408989ad48a21492842087"


def test_unseeded_streams_ignore_every_global_generator():
    def draw():
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)
        return Randomness().stream("noise", 0).words(4).tolist()

    assert draw() != draw()


def test_seeded_streams_repeat_and_differ_by_seed_purpose_and_index():
    keys = [(1, "noise", 0), (1 + 2**32, "noise", 0), (1, "cohort", 0), (1, "noise", 1)]
    words = [int(Randomness(seed).stream(*rest).words(1)[0]) for seed, *rest in [*keys, keys[0]]]
    assert len(set(words)) == 4
    assert words[0] == words[-1]


def test_noise_is_gaussian_at_its_scale_and_a_five_percent_error_would_show():
    draws = gaussian_noise(400_001, 2.5, Randomness(0).stream("noise", 0))
    assert stats.kstest(draws, "norm", args=(0, 2.5)).pvalue > 1e-6
    assert abs(stats.kurtosis(draws)) < 5 * np.sqrt(24 / len(draws))
    for wrong in (2.5 * 0.95, 2.5 * 1.05):
        assert stats.kstest(draws, "norm", args=(0, wrong)).pvalue < 1e-6


def test_noise_coordinates_are_uncorrelated_at_every_lag():
    draws = gaussian_noise(2**19, 1, Randomness(1).stream("noise", 0))
    correlation = np.fft.irfft(np.abs(np.fft.rfft(draws)) ** 2) / len(draws)
    assert np.abs(correlation[1 : len(draws) // 2]).max() < 7 / np.sqrt(len(draws))


def test_each_coordinate_is_half_the_sum_of_four_float64_draws(monkeypatch):
    monkeypatch.setattr(noise, "_sums_of_two_normals", lambda size, _: np.full(size, 2 + 2e-12))
    assert gaussian_noise(3, 1, Stream(bytes(32))) == pytest.approx(
        [2 + 2e-12] * 3, rel=1e-15, abs=0
    )


def test_cohorts_have_the_mean_and_the_variance_of_poisson_sampling():
    cohorts = [poisson_sample(500, 0.1, Randomness(0).stream("cohort", t)) for t in range(4000)]
    sizes = np.array([len(cohort) for cohort in cohorts])
    assert sizes.mean() == pytest.approx(50, abs=5 * np.sqrt(45 / 4000))
    assert sizes.var() == pytest.approx(45, rel=5 * np.sqrt(2 / 4000))  # fixed-size would give 0
    counts = np.bincount(np.concatenate(cohorts), minlength=500)
    assert np.abs(counts - 400).max() < 6.5 * np.sqrt(360)


def test_a_rate_of_one_takes_everyone():
    assert poisson_sample(3, 1.0, Randomness().stream("cohort", 0)).tolist() == [0, 1, 2]


def test_every_coordinate_of_even_the_shortest_noise_is_a_full_draw():
    for size in (1, 3):
        draws = np.array(
            [gaussian_noise(size, 1.0, Randomness(0).stream("", n)) for n in range(1500)]
        )
        assert draws.std(axis=0) == pytest.approx([1] * size, abs=0.1)
