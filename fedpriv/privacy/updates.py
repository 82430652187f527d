"""The two forms of a user's update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Update = NDArray[np.floating[Any]]  # a model change: all trainable tensors, flattened and joined

_BLOCK = 32_768  # coordinates widened to float64 at a time, so that they stay in cache


@dataclass(frozen=True, kw_only=True)
class SparseUpdate:
    """An update that begins with a table, such as an embedding, and lists only some of its rows.

    The other rows are zero. A row that is listed more than once is the sum of its listings.
    """

    table_shape: tuple[int, int]
    rows: NDArray[np.integer[Any]]
    values: Update  # the listed rows, and then everything after the table

    @classmethod
    def of(cls, update: "Update | SparseUpdate") -> "SparseUpdate":
        """Return any update in this form; a dense one begins with an empty table."""
        if isinstance(update, SparseUpdate):
            return update
        return cls(table_shape=(0, 1), rows=np.empty(0, np.intp), values=update)

    @property
    def listed_size(self) -> int:
        """The number of values that belong to the table."""
        return len(self.rows) * self.table_shape[1]

    @property
    def table_size(self) -> int:
        """The number of coordinates in the whole table."""
        return self.table_shape[0] * self.table_shape[1]

    def listed_rows(self) -> Update:
        """Return a view [rows, width] of the values that belong to the table."""
        return self.values[: self.listed_size].reshape(-1, self.table_shape[1])

    def fits(self, size: int, first_tensor: int) -> bool:
        """Say whether it stands for `size` coordinates, with its table in the first tensor."""
        rows, (height, width) = self.rows, self.table_shape
        return (
            rows.ndim == 1
            and rows.dtype.kind in "iu"
            and width > 0
            and 0 <= self.table_size <= first_tensor
            and self.values.shape == (self.listed_size + size - self.table_size,)
            and (len(rows) == 0 or 0 <= rows.min() <= rows.max() < height)
        )

    def merged(self) -> "SparseUpdate":
        """Return the same update with each row listed once, so that `values` has its norm."""
        if len(self.rows) < 2 or np.all(self.rows[1:] > self.rows[:-1]):
            return self
        rows, places = np.unique(self.rows, return_inverse=True)
        table = np.zeros((len(rows), self.table_shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(table, places, self.listed_rows())
        values = np.concatenate([table.ravel(), self.values[self.listed_size :]])
        return SparseUpdate(table_shape=self.table_shape, rows=rows, values=values)

    def norm(self, part: slice) -> float:
        """Return the float64 norm of a part of a merged update's values."""
        with np.errstate(over="ignore", invalid="ignore"):
            widened = (block.astype(np.float64) for block in _blocks(self.values[part]))
            return math.sqrt(sum(float(block @ block) for block in widened))

    def add_to(self, total: Update, part: slice, scale: float) -> None:
        """Add a multiple of a part of a merged update's values to a vector of all coordinates.

        The part that starts at 0 must hold all of the listed rows.
        """
        if part.start == 0:
            table = total[: self.table_size].reshape(self.table_shape)
            count = _BLOCK // self.table_shape[1] + 1
            pairs = zip(_blocks(self.rows, count), _blocks(self.listed_rows(), count), strict=True)
            for rows, block in pairs:
                table[rows] += _scaled(block, scale)
        first, unlisted = max(part.start, self.listed_size), self.table_size - self.listed_size
        targets = _blocks(total[first + unlisted : part.stop + unlisted])
        for target, block in zip(targets, _blocks(self.values[first : part.stop]), strict=True):
            target += _scaled(block, scale)


def dense(update: Update | SparseUpdate) -> Update:
    """Return an update with all of its coordinates."""
    if not isinstance(update, SparseUpdate):
        return update
    update = update.merged()
    table = np.zeros(update.table_shape, update.values.dtype)
    table[update.rows] = update.listed_rows()
    return np.concatenate([table.ravel(), update.values[update.listed_size :]])


def _blocks(array: NDArray[Any], size: int = _BLOCK) -> Iterator[NDArray[Any]]:
    return (array[start : start + size] for start in range(0, len(array), size))


def _scaled(block: Update, scale: float) -> Update:
    if scale == 1:
        return block
    widened = block.astype(np.float64)
    widened *= scale
    return widened
