"""Vectors modulo 2^32: masks, rounded noise, and the helper's answer, which holds their sum."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.randomness import Stream
from fedpriv.privacy.secure_aggregation.description import Description

Words = NDArray[np.uint32]  # whose arithmetic wraps
WORD = np.dtype("<u4")
Admitted = Mapping[bytes, bytes]  # each device's sealed seed, by its key
HEADING_BYTES = 72


def mask_of(seed: bytes, length: int) -> Words:
    """Return the seed's AES-256-CTR stream, from a zero counter, as little-endian words."""
    return Stream(seed).words((length + 1) // 2).view(WORD)[:length]


def rounded_noise(
    description: Description,
    correlate: Callable[[NDArray[np.float64]], NDArray[np.float64]],
    stream: Stream,
) -> Words:
    """Return one server's noise for a step. The buffers behind `correlate` stay unrounded.

    For a sum of integers, adding rounded noise is rounding the noised sum: post-processing.
    """
    noise = correlate(gaussian_noise(description.length, description.noise_std, stream))
    return np.rint(noise).astype(np.int64).astype(WORD)


def answer_heading(description: Description, step: int, admitted: Admitted) -> bytes:
    """Return what an answer begins with: its mechanism, its step and a hash of the admitted set."""
    listed = b"".join(key + admitted[key] for key in sorted(admitted))
    return description.digest + step.to_bytes(8, "little") + hashlib.sha256(listed).digest()
