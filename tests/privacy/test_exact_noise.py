"""Integer sums and the discrete Gaussian."""

import math
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare, kstest

from fedpriv.errors import InputError
from fedpriv.privacy import discrete_gaussian as sampler
from fedpriv.privacy import round_noise
from fedpriv.privacy.arrivals import ArrivalCount
from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.privacy.estimators import ClippedDenominator, FixedDenominator
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.updates import SparseUpdate, dense
from fedpriv.training.device_sum import add_stacks
from tests.serving import open_round


def draw(size, sigma):
    return sampler.discrete_gaussian(size, sigma, Randomness(0).stream("noise", sigma))


def parameters(noise_multiplier=1.0, clip_norm=0.3, **changes):
    return RoundParameters(
        **{"estimator": FixedDenominator(100), "exact_noise": True} | changes,
        sampling_rate=0.1,
        noise_multiplier=noise_multiplier,
        clipping=Clipping(clip_norm),
        randomness=Randomness(0),
    )


@pytest.mark.parametrize("sigma", [1, 2, 3, 10])
def test_small_scales_have_the_exact_probabilities(sigma):
    drawn, edge = draw(1_000_000, sigma), 4 * sigma
    observed = np.bincount(np.clip(drawn, -edge, edge) + edge)

    def fit(scale):
        values = np.arange(-50 * sigma, 50 * sigma + 1)
        weights = np.exp(-(values**2) / (2 * scale**2))
        expected = np.bincount(np.clip(values, -edge, edge) + edge, weights / weights.sum())
        return chisquare(observed, expected * len(drawn)).pvalue

    assert fit(sigma) > 1e-6 > max(fit(1.01 * sigma), fit(0.99 * sigma))


@pytest.mark.parametrize("sigma", [3 * 2**22 + 1, sampler.LARGEST_SIGMA])
def test_large_scales_are_gaussian_and_independent_down_to_their_last_bits(sigma):
    drawn = draw(300_000, sigma)
    assert kstest(drawn / sigma, "norm").pvalue > 1e-6 > kstest(drawn / sigma / 1.05, "norm").pvalue
    assert chisquare(np.bincount(drawn % 64)).pvalue > 1e-6
    for lag in (1, sampler._PART):
        assert abs(np.corrcoef(drawn[lag:], drawn[:-lag])[0, 1]) < 0.011


def test_words_that_would_favour_some_values_are_drawn_again():
    given = iter([[5, 2**64 - 1, 2**64 - 6], [2**64 - 2, 7], [9]])
    stream = SimpleNamespace(words=lambda _: np.array(next(given), np.uint64))
    words, width = sampler._words_below(3, 10, stream)
    assert (words.tolist(), width) == ([5, 9, 7], 2**64 // 10)


@pytest.mark.parametrize("mode", ["flat", "per-layer"])
@pytest.mark.parametrize("bits", [3, 24])
@pytest.mark.parametrize("size", [1e-12, 0.01, 0.07, 1, 1e30])
def test_every_path_adds_the_same_whole_steps_within_the_bound(mode, bits, size):
    values = (np.random.default_rng(0).normal(size=16) * size).astype("f4")
    sparse = SparseUpdate(table_shape=(5, 2), rows=np.array([0, 3, 4]), values=values)
    clipping, sizes = Clipping(0.3, mode, bits), [12, 8]
    sums = [ClippedSum(clipping, sizes) for _ in range(3)]
    sums[0].add(sparse, 0.9)
    sums[1].add(dense(sparse), 0.9)
    add_stacks(sums[2], [([0], torch.from_numpy(dense(sparse))[None])], {0: 0.9})
    (floats := ClippedSum(Clipping(0.3, mode), sizes)).add(sparse, 0.9)
    for summed in sums:
        steps = [Fraction(value) / Fraction(clipping.step) for value in summed.total]
        assert all(step.denominator == 1 for step in steps)
        assert sum(step**2 for step in steps) <= clipping.steps**2 <= 4**bits
        lost = np.abs(floats.total) - np.abs(summed.total)
        assert -1e-15 <= lost.min() <= lost.max() <= clipping.step


def test_an_update_that_the_floats_let_past_the_bound_adds_nothing(monkeypatch):
    monkeypatch.setattr("fedpriv.privacy.clipping._MARGIN", 1.001)
    (summed := ClippedSum(Clipping(1.0, "flat", 24), [2])).add(np.array([3.0, 4.0]), 1)
    assert not summed.total.any()


@pytest.mark.parametrize("multiplier", [0.01, 0.84, 4.0, 300.0])
@pytest.mark.parametrize("clip_norm", [1e-9, 0.25, 0.3, 15.0])
@pytest.mark.parametrize("arrivals", [None, ArrivalCount(0.01), ArrivalCount(0.2)])
def test_the_noise_on_update_and_count_is_just_above_what_is_charged(
    multiplier, clip_norm, arrivals, monkeypatch
):
    sigmas = []
    monkeypatch.setattr(
        round_noise,
        "discrete_gaussian",
        lambda size, sigma, _: sigmas.append(sigma) or np.full(size, sigma),
    )
    chosen = parameters(multiplier, clip_norm, arrivals=arrivals)
    private = open_round(chosen, lambda _: 0, 100, [2])
    assert private.finish() == pytest.approx([chosen.noise_std] * 2, rel=1e-4)
    if arrivals:
        assert private.noised_updates == pytest.approx(multiplier / arrivals.share, abs=0.51)
    sensitivities = [chosen.clipping.steps, getattr(private._noise, "_count_steps", 0)]
    cost = sum(Fraction(s) ** 2 / (sigma**2 - 4) for s, sigma in zip(sensitivities, sigmas))  # noqa: B905
    assert 0.9999 < cost * Fraction(private.release.noise_multiplier) ** 2 <= 1
    assert max(sigmas) <= sampler.LARGEST_SIGMA


def test_a_round_is_the_average_plus_noise_of_the_declared_size():
    chosen, size = parameters(), 200_000
    private = open_round(chosen, lambda _: 0, 100, [size])
    for _ in range(10):
        private.sum.add(np.eye(1, size)[0], 1)
    average = private.finish()
    assert average[0] == pytest.approx(0.3, abs=5 * chosen.noise_std)
    assert average[1:].std() == pytest.approx(chosen.noise_std, rel=5 / math.sqrt(2 * size))


def test_what_cannot_be_exact_is_refused():
    with pytest.raises(InputError, match="fixed"):
        parameters(estimator=ClippedDenominator(90))
    private = open_round(parameters(), lambda _: 0, 100, [2])
    private.sum.total += 0.1
    with pytest.raises(RuntimeError, match="whole steps"):
        private.finish()
