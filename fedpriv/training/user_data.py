"""One user's examples, given as tensors or tables of equal length or as a torch Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only
from torch.utils.data import TensorDataset, default_collate


def count_examples(data: Any) -> int:
    """Return how many examples a user has; None stands for a user without any."""
    if data is None:
        return 0
    columns = _columns(data)
    if columns is None:
        return len(data)
    lengths = {len(column) for column in columns}
    if len(lengths) != 1:
        raise ValueError("a user's tensors differ in length; each needs one row an example")
    return lengths.pop()


def take_batch(data: Any, indices: NDArray[np.intp], device: str = "cpu") -> Any:
    """Return the chosen examples as a DataLoader would: a tuple or dictionary of tensors."""
    if device != "cpu":
        return tree_map_only(torch.Tensor, lambda part: part.to(device), take_batch(data, indices))
    columns = _columns(data)
    if columns is None:
        return default_collate([data[int(index)] for index in indices])
    batch = tuple(_take_rows(column, indices) for column in columns)
    if _has_named_columns(data):
        return dict(zip(data, batch, strict=True))
    return batch[0] if _is_array(data) else batch


def is_pandas(data: Any) -> bool:
    """Say whether this is a Series or a DataFrame, whose [] goes by label and not by position."""
    return hasattr(type(data), "iloc")


def _take_rows(column: Any, indices: NDArray[np.intp]) -> Any:
    if torch.is_tensor(column):
        return column.index_select(0, torch.from_numpy(indices))
    if isinstance(column, list | tuple):
        return default_collate([column[index] for index in indices])
    rows = column.iloc[indices].to_numpy(copy=True) if is_pandas(column) else column[indices]
    if isinstance(rows, np.ndarray) and rows.dtype == object:  # each cell is an array, or text
        return default_collate(list(rows))
    return torch.as_tensor(rows)


def _is_array(data: Any) -> bool:
    return isinstance(data, torch.Tensor | np.ndarray) or is_pandas(data)


def _has_named_columns(data: Any) -> bool:
    return isinstance(data, Mapping) or (is_pandas(data) and data.ndim == 2)


def _columns(data: Any) -> list[Any] | None:
    """Return the arrays of a user given column by column, or None for one given by example."""
    if _has_named_columns(data):
        return [column for _, column in data.items()]
    if _is_array(data):
        return [data]
    if type(data) is TensorDataset:
        return list(data.tensors)
    if isinstance(data, tuple | list) and data and all(map(_is_array, data)):
        return list(data)
    return None
