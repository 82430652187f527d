"""The top singular values and directions of updates that do not fit in memory.

With the updates as the rows of A = USVᵀ, the small Gram matrix AAᵀ has the eigenvectors U and the
eigenvalues S². So one pass over A finds U and S, and a second finds Vᵀ = S⁻¹UᵀA.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, stats

_VALUES_AT_ONCE = 1 << 22
_ROUNDING = 1e-6  # a value this far below the first is float32's rounding, not a direction

Matrix = NDArray[np.float64]


def top_components(updates: NDArray[Any], count: int) -> tuple[Matrix, Matrix]:
    """Return up to `count` singular values, and their left singular vectors as columns.

    There are none if the updates are zero or not finite.
    """
    gram = np.zeros((len(updates), len(updates)))
    for _, block in _column_blocks(updates):
        gram += block @ block.T
    if not np.isfinite(gram).all():
        return np.empty(0), np.empty((len(gram), 0))
    largest = (max(len(gram) - count, 0), len(gram) - 1)
    eigenvalues, eigenvectors = linalg.eigh(gram, subset_by_index=largest)  # in ascending order
    values = np.sqrt(np.maximum(eigenvalues[::-1], 0))
    kept = int(np.sum(values > _ROUNDING * values[0]))
    return values[:kept], eigenvectors[:, ::-1][:, :kept]


def write_directions(
    updates: NDArray[Any], values: Matrix, left: Matrix, out: NDArray[Any]
) -> None:
    """Fill the rows of `out` with the first right singular vectors."""
    weights = (left / values).T[: len(out)]
    for columns, block in _column_blocks(updates):
        out[:, columns] = weights @ block


def fit_power_law(values: Matrix) -> dict[str, float]:
    """Return the least-squares line of log singular value against log rank."""
    line = stats.linregress(np.log(np.arange(1, len(values) + 1)), np.log(values))
    fit = {"slope": line.slope, "intercept": line.intercept, "r_squared": line.rvalue**2}
    return {name: float(value) for name, value in fit.items()}


def _column_blocks(updates: NDArray[Any]) -> Iterator[tuple[slice, Matrix]]:
    width = max(_VALUES_AT_ONCE // len(updates), 1024)
    for first in range(0, updates.shape[1], width):
        columns = slice(first, first + width)
        yield columns, np.asarray(updates[:, columns], dtype=np.float64)
