"""Dropout whose masks follow from one user's own seed, on any device and under `vmap`.

A generator would deal its numbers out by position in the chunk. Here an element is kept if
seed * scramble(its number), modulo 2^64, passes a threshold. That takes the same few kernels for
any number of users, and gives the same masks on a CPU and a GPU.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64  # two odd constants of SplitMix64, as signed integers
_MIXER = 0xBF58476D1CE4E5B9 - 2**64


def draw_seeds(rng: np.random.Generator, steps: int) -> NDArray[np.int64]:
    """Return an odd seed for each of a user's steps, without advancing their stream."""
    state = rng.bit_generator.state
    seeds = rng.bit_generator.random_raw(steps)
    rng.bit_generator.state = state
    return seeds.view(np.int64) | 1


class SeededDropout:
    """The dropout of one forward pass. Each call goes on numbering where the last one ended."""

    def __init__(self, seed: torch.Tensor) -> None:
        self._seed, self._next = seed, 1

    def __call__(
        self, values: torch.Tensor, p: float, shape: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Zero each value with probability p, and scale the rest. `shape` is the mask's."""
        if not 0 <= p <= 1:
            raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
        if p in (0, 1):
            return values * 0 if p else values
        shape = values.shape if shape is None else shape
        first, self._next = self._next, self._next + math.prod(shape)
        numbers = _scramble(torch.arange(first, self._next, device=values.device)).view(shape)
        is_kept = self._seed * numbers >= int(p * 2**64) - 2**63
        return values * is_kept / (1 - p)


def _scramble(numbers: torch.Tensor) -> torch.Tensor:
    for factor in (_GOLDEN_RATIO, _MIXER):
        numbers = numbers * factor
        numbers = numbers ^ (numbers >> 32)
    return numbers
