"""Gaussian noise from a secret stream."""

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.randomness import Stream

_BLOCK = 4096  # coordinates drawn at a time, so that the temporaries stay in cache


def gaussian_noise(size: int, noise_std: float, stream: Stream) -> NDArray[np.float64]:
    """Return `size` independent draws from Normal(0, noise_std**2).

    Each is half the sum of four standard draws. A single floating-point draw can be inverted to
    test guesses about the value it hides; a sum makes that search too large (Holohan and Braghin
    2021). This is a mitigation, not a proof.
    """
    noise = np.empty(size)
    for start in range(0, size, _BLOCK):
        block = noise[start : start + _BLOCK]
        _standard_normal(4 * block.size, stream).reshape(4, -1).sum(axis=0, out=block)
    noise *= noise_std / 2
    return noise


def _standard_normal(size: int, stream: Stream) -> NDArray[np.float64]:
    """Marsaglia's polar method: a uniform point of the unit disc gives two normal draws."""
    draws: list[NDArray[np.float64]] = []
    missing = size
    while missing > 0:
        points = 2 * missing // 3 + 8  # pi/4 of them fall inside the disc
        x, y = stream.words(2 * points).view(np.int64).reshape(2, -1) * 2.0**-63
        square = x * x + y * y
        inside = np.flatnonzero((square > 0) & (square < 1))
        square = square[inside]
        stretch = np.sqrt(-2 * np.log(square) / square)
        draws += [x[inside] * stretch, y[inside] * stretch]
        missing -= 2 * inside.size
    return np.concatenate(draws)[:size]
