"""Gaussian noise from a secret stream."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.randomness import Stream

_PART = 1 << 17  # coordinates for one thread at a time
_BLOCK = 8192  # coordinates drawn at a time, so that the temporaries stay in cache


def gaussian_noise(size: int, noise_std: float, stream: Stream) -> NDArray[np.float64]:
    """Return `size` independent draws from Normal(0, noise_std**2).

    Each is half the sum of four standard draws. A single floating-point draw can be inverted to
    test guesses about the value it hides; a sum makes that search too large (Holohan and Braghin
    2021). This is a mitigation, not a proof.
    """
    noise = np.empty(size)
    parts = np.array_split(noise, size // _PART + 1)
    # The workers' cores are idle now. Each part has its own stream, so the order does not matter.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_fill, parts, [stream.fork() for _ in parts]))
    noise *= noise_std / 2
    return noise


def _fill(part: NDArray[np.float64], stream: Stream) -> None:
    for start in range(0, part.size, _BLOCK):
        block = part[start : start + _BLOCK]
        first, second = _sums_of_two_normals(2 * block.size, stream).reshape(2, -1)
        np.add(first, second, out=block)


def _sums_of_two_normals(size: int, stream: Stream) -> NDArray[np.float64]:
    """Marsaglia's polar method: a uniform point (x, y) of the unit disc gives two normal draws.

    They are x and y, each times sqrt(-2 ln(s) / s) for s = x^2 + y^2.
    """
    sums = np.empty(0)
    while (missing := size - sums.size) > 0:
        points = 13 * missing // 10 + 8  # pi/4 of them fall inside the disc
        x, y = stream.words(2 * points).view(np.int64).reshape(2, -1) * 2.0**-63
        square = x * x + y * y
        inside = np.flatnonzero((square > 0) & (square < 1))[:missing]
        square = square.take(inside)
        sums = np.concatenate([sums, (x + y).take(inside) * np.sqrt(-2 * np.log(square) / square)])
    return sums
