"""One user's examples: columns of equal length, a table, or a sequence such as a Dataset."""

from collections.abc import Callable, Mapping
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only
from torch.utils.data import TensorDataset, default_collate

Collate = Callable[[list[Any]], Any]


class CollatedExamples:
    """A user's examples, with the task's own function from a list of them to a batch.

    A list is always a list of examples here, since they may be tensors of unequal length.
    """

    def __init__(self, data: Any, fresh_collate: Callable[[], Collate]) -> None:
        self._data, self._fresh_collate = data, fresh_collate
        if isinstance(data, tuple) and all(_is_array(c) or isinstance(c, list) for c in data):
            self._columns = list(data) or None
        else:
            self._columns = None if isinstance(data, list) else _columns(data)

    def __len__(self) -> int:
        return _count(self._data, self._columns)

    def batch(self, indices: NDArray[np.intp]) -> Any:
        """Return what the function makes of the chosen examples."""
        if self._columns is None:
            return self._collate(_examples(self._data, indices))
        cells = (_cells(column, indices) for column in self._columns)
        return self._collate([_arranged(self._data, row) for row in zip(*cells, strict=True)])

    @cached_property
    def _collate(self) -> Collate:
        """This user's own copy, so that a callable object carries nothing to the next user."""
        return self._fresh_collate()


def count_examples(data: Any) -> int:
    """Return how many examples a user has; None stands for a user without any."""
    return 0 if data is None else _count(data, _columns(data))


def take_batch(data: Any, indices: NDArray[np.intp], device: str = "cpu") -> Any:
    """Return the chosen examples as a DataLoader would: a tuple or dictionary of tensors."""
    if device != "cpu":
        return _moved(take_batch(data, indices), device)
    if _is_tensor_tuple(data):  # the usual form, whose batches must cost a small model little
        rows = torch.from_numpy(indices)
        return tuple([column.index_select(0, rows) for column in data])
    if isinstance(data, CollatedExamples):
        return data.batch(indices)
    if (columns := _columns(data)) is not None:
        return _arranged(data, tuple(_take_rows(column, indices) for column in columns))
    if is_hugging_face(data) and data.format["type"] not in ("torch", "numpy", "custom"):
        data = data.with_format("torch", data.format["columns"])  # of lists and images too
    return _stacked(_examples(data, indices))


def is_plain_arrays(data: Any) -> bool:
    """Say whether a user's columns are all tensors or arrays of numbers, so a batch is rows."""
    columns = _columns(data)
    return columns is not None and all(
        torch.is_tensor(column) or (isinstance(column, np.ndarray) and column.dtype.kind in "biuf")
        for column in columns
    )


def is_hugging_face(data: Any) -> bool:
    """Say whether this is a datasets.Dataset."""
    return hasattr(type(data), "with_format") and hasattr(type(data), "select")


def is_pandas(data: Any) -> bool:
    """Say whether this is a Series or a DataFrame, whose [] goes by label and not by position."""
    return hasattr(type(data), "iloc")


def _count(data: Any, columns: list[Any] | None) -> int:
    if columns is None:
        return len(data)
    lengths = {len(column) for column in columns}
    if len(lengths) != 1:
        raise ValueError(
            "a user's tensors differ in length; each needs one row an example, unless they are a "
            "list of examples and the task has a collate function"
        )
    return lengths.pop()


def _examples(data: Any, indices: NDArray[np.intp]) -> list[Any]:
    if not is_hugging_face(data):
        return [data[index] for index in indices.tolist()]
    if data.format["type"] in ("pandas", "arrow", "polars"):  # in which a row is a whole table
        data = data.with_format(None, data.format["columns"])
    if data.format["type"] == "custom":  # a transform may treat its rows as one batch
        return [data[index] for index in indices.tolist()]
    return list(data.__getitems__(indices.tolist()))


def _cells(column: Any, indices: NDArray[np.intp]) -> list[Any]:
    if is_pandas(column):
        return list(column.iloc[indices].to_numpy(copy=True))
    return [column[index] for index in indices.tolist()]


def _arranged(data: Any, values: tuple[Any, ...]) -> Any:
    """Return a value for each of a user's columns, in the form that the columns have."""
    if _has_named_columns(data):
        return dict(zip(data, values, strict=True))
    return values[0] if _is_array(data) else values


def _take_rows(column: Any, indices: NDArray[np.intp]) -> Any:
    if torch.is_tensor(column):
        return column.index_select(0, torch.from_numpy(indices))
    if isinstance(column, list | tuple):
        return _stacked(_cells(column, indices))
    rows = column.iloc[indices].to_numpy(copy=True) if is_pandas(column) else column[indices]
    if isinstance(rows, np.ndarray) and rows.dtype == object:  # cells hold arrays, lists or text
        return _stacked([torch.tensor(cell) if _lists_numbers(cell) else cell for cell in rows])
    if is_pandas(column) and rows.dtype.kind in "mM":
        raise ValueError(f"the column {column.name!r} holds times; drop it, or make it numbers")
    return torch.as_tensor(rows)


def _lists_numbers(cell: Any) -> bool:
    if not isinstance(cell, list):
        return False
    return not cell or isinstance(cell[0], Number) or _lists_numbers(cell[0])


def _stacked(examples: list[Any]) -> Any:
    try:
        return default_collate(examples)
    except RuntimeError as error:
        raise ValueError(
            f"a user's examples cannot be stacked ({error}); for examples of unequal length, give "
            "the task a collate function that pads them"
        ) from error


def _moved(batch: Any, device: str) -> Any:
    if hasattr(batch, "to"):  # a tensor, or a container such as a tokeniser's BatchEncoding
        return batch.to(device)
    return tree_map_only(torch.Tensor, lambda part: part.to(device), batch)


def _is_tensor_tuple(data: Any) -> bool:
    return type(data) is tuple and set(map(type, data)) == {torch.Tensor}


def _is_array(data: Any) -> bool:
    return isinstance(data, torch.Tensor | np.ndarray) or is_pandas(data)


def _has_named_columns(data: Any) -> bool:
    return isinstance(data, Mapping) or (is_pandas(data) and data.ndim == 2)


def _columns(data: Any) -> list[Any] | None:
    """Return the arrays of a user given column by column, or None for one given by example."""
    if _is_tensor_tuple(data):
        return list(data)
    if _has_named_columns(data):
        return [column for _, column in data.items()]
    if _is_array(data):
        return [data]
    if type(data) is TensorDataset:
        return list(data.tensors)
    if isinstance(data, tuple | list) and data and all(map(_is_array, data)):
        return list(data)
    return None
