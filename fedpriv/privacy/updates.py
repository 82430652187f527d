"""The two forms of a user's update."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Update = NDArray[np.floating[Any]]  # a model change: all trainable tensors, flattened and joined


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
        if np.all(self.rows[1:] > self.rows[:-1]):
            return self
        rows, places = np.unique(self.rows, return_inverse=True)
        table = np.zeros((len(rows), self.table_shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            np.add.at(table, places, self.listed_rows())
        values = np.concatenate([table.ravel(), self.values[self.listed_size :]])
        return SparseUpdate(table_shape=self.table_shape, rows=rows, values=values)

    def add_to(self, total: Update) -> None:
        """Add a merged update to a vector with all coordinates."""
        total[: self.table_size].reshape(self.table_shape)[self.rows] += self.listed_rows()
        total[self.table_size :] += self.values[self.listed_size :]


def dense(update: Update | SparseUpdate) -> Update:
    """Return an update with all of its coordinates."""
    if not isinstance(update, SparseUpdate):
        return update
    size = update.table_size + len(update.values) - update.listed_size
    whole = np.zeros(size, update.values.dtype)
    update.merged().add_to(whole)
    return whole
