"""The top singular values and directions of updates that do not fit in memory.

With the updates as the rows of A, orthogonal iteration is V ← orthonormalise(AᵀAV). Every such V
is AᵀU for a small U, and U ← orthonormalise(AAᵀU) spans the same spaces. So one pass over A finds
AAᵀ, the iteration needs nothing else, and a second pass turns U into V.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

_VALUES_AT_ONCE = 1 << 22
_SPARE = 10  # further columns, without which the last values would converge slowly
_MOST_ITERATIONS, _TOLERANCE = 200, 1e-7
_ROUNDING = 1e-6  # a value this far below the first is float32's rounding, not a direction

Matrix = NDArray[np.float64]


def top_components(
    updates: NDArray[Any], count: int, rng: np.random.Generator
) -> tuple[Matrix, Matrix]:
    """Return up to `count` singular values, and their left vectors as columns."""
    gram = np.zeros((len(updates), len(updates)))
    for _, block in _column_blocks(updates):
        gram += block @ block.T
    product = gram @ rng.standard_normal((len(gram), min(count + _SPARE, len(gram))))
    previous = np.inf
    for _ in range(_MOST_ITERATIONS):
        span = np.linalg.qr(product).Q
        product = gram @ span
        squares, rotation = np.linalg.eigh(span.T @ product)
        values = np.sqrt(np.maximum(squares[::-1][:count], 0))
        if np.all(abs(values - previous) <= _TOLERANCE * values[0]):
            break
        previous = values
    kept = int(np.sum(values > _ROUNDING * values[0]))
    return values[:kept], span @ rotation[:, ::-1][:, :kept]


def write_directions(
    updates: NDArray[Any], values: Matrix, left: Matrix, out: NDArray[Any]
) -> None:
    """Fill the rows of `out` with the first right singular vectors."""
    weights = (left / values).T[: len(out)]
    for columns, block in _column_blocks(updates):
        out[:, columns] = weights @ block


def fit_power_law(values: Matrix) -> dict[str, float]:
    """Return the line through log value against log rank."""
    line = stats.linregress(np.log(np.arange(1, len(values) + 1)), np.log(values))
    fit = {"slope": line.slope, "intercept": line.intercept, "r_squared": line.rvalue**2}
    return {name: float(value) for name, value in fit.items()}


def _column_blocks(updates: NDArray[Any]) -> Iterator[tuple[slice, Matrix]]:
    width = max(_VALUES_AT_ONCE // len(updates), 1024)
    for first in range(0, updates.shape[1], width):
        columns = slice(first, first + width)
        yield columns, np.asarray(updates[:, columns], dtype=np.float64)
