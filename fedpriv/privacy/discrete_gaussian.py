"""The discrete Gaussian, drawn with integer arithmetic alone (Canonne, Kamath and Steinke 2020).

Each of the paper's loops runs on the array of the draws that are still undecided.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.randomness import Stream

Integers = NDArray[np.int64]

LARGEST_SIGMA = 2**26
_REACH = 40  # in sigmas. Squares then fit 63 bits, and under e^-790 of the probability is lost.
_PART = 1 << 16  # draws for one thread at a time, so that the temporaries stay in cache


def discrete_gaussian(size: int, sigma: int, stream: Stream) -> Integers:
    """Return independent integers, each x with a probability in proportion to exp(-x²/2σ²)."""
    if not 1 <= sigma <= LARGEST_SIGMA:
        raise ValueError(f"A sigma of {sigma} is outside the range of this sampler.")
    sizes = [min(_PART, size - first) for first in range(0, size, _PART)]
    streams = [stream.fork() for _ in sizes]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.concatenate(list(pool.map(_draw, sizes, [sigma] * len(sizes), streams)))


def _draw(size: int, sigma: int, stream: Stream) -> Integers:
    """Accept a discrete Laplace y of scale σ with the chance exp(-(|y| - σ)² / 2σ²)."""
    drawn = np.zeros(0, np.int64)
    while (missing := size - len(drawn)) > 0:
        tries = _laplace(missing * 17 // 8 + 16, sigma, stream)  # about 48% of them survive
        tries = tries[np.abs(tries) <= _REACH * sigma]
        exponents = (np.abs(tries) - sigma) ** 2
        drawn = np.concatenate([drawn, tries[_exp_coins(exponents, 2 * sigma**2, stream)]])
    return drawn[:size]


def _laplace(tries: int, scale: int, stream: Stream) -> Integers:
    """Return up to `tries` integers, each y with a probability in proportion to exp(-|y|/scale)."""
    words, width = _words_below(tries, scale, stream)
    fractions = (words // width).astype(np.int64)
    magnitudes = fractions[_small_exp_coins(fractions, scale, stream)]
    magnitudes += scale * _geometric(len(magnitudes), stream)
    signs = 1 - 2 * (stream.words(len(magnitudes)) & np.uint64(1)).astype(np.int64)
    return (signs * magnitudes)[(magnitudes > 0) | (signs > 0)]  # or 0 would come up twice as often


def _geometric(size: int, stream: Stream) -> Integers:
    """Return counts that reach each k with the chance exp(-k)."""
    counts, going = np.zeros(size, np.int64), np.arange(size)
    while len(going):
        going = going[_small_exp_coins(np.ones(len(going), np.int64), 1, stream)]
        counts[going] += 1
    return counts


def _exp_coins(numerators: Integers, denominator: int, stream: Stream) -> NDArray[np.bool_]:
    """Return coins that are true with the chances exp(-numerator / denominator)."""
    wholes = numerators // denominator
    coins = _small_exp_coins(numerators - wholes * denominator, denominator, stream)
    large = np.flatnonzero(coins & (wholes > 0))
    coins[large] = _geometric(len(large), stream) >= wholes[large]
    return coins


def _small_exp_coins(numerators: Integers, denominator: int, stream: Stream) -> NDArray[np.bool_]:
    """The same for ratios r of at most 1.

    Toss coins with the chances r/1, r/2, r/3 ... The first to fail is an odd one with the chance
    exp(-r).
    """
    coins, going = np.ones(len(numerators), np.bool_), np.arange(len(numerators))
    own, toss = numerators.view(np.uint64), 1
    while len(going):
        words, width = _words_below(len(going), denominator * toss, stream)
        passed = np.flatnonzero(words < own * width)
        going, own, toss = going.take(passed), own.take(passed), toss + 1
        coins[going] = toss % 2 == 1
    return coins


def _words_below(size: int, parts: int, stream: Stream) -> tuple[NDArray[np.uint64], np.uint64]:
    """Return words that are uniform over `parts` runs of equal width from 0 on, and that width."""
    width = (2**64 - 1) // parts
    words = stream.words(size)
    while len(beyond := np.flatnonzero(words >= np.uint64(width * parts))):
        words = words.copy()
        words[beyond] = stream.words(len(beyond))
    return words, np.uint64(width)
