"""One user's examples, given as tensors of equal length or as a torch Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_map_only
from torch.utils.data import TensorDataset, default_collate

_ARRAYS = (torch.Tensor, np.ndarray)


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
    rows = torch.from_numpy(indices)
    batch = tuple(
        column.index_select(0, rows)
        if torch.is_tensor(column)
        else torch.as_tensor(column[indices])
        for column in columns
    )
    if isinstance(data, Mapping):
        return dict(zip(data, batch, strict=True))
    return batch[0] if isinstance(data, _ARRAYS) else batch


def _columns(data: Any) -> list[Any] | None:
    """Return the arrays of a user given column by column, or None for one given by example."""
    if isinstance(data, _ARRAYS):
        return [data]
    if type(data) is TensorDataset:
        return list(data.tensors)
    if isinstance(data, Mapping):
        return list(data.values())
    if isinstance(data, tuple | list) and data and all(isinstance(x, _ARRAYS) for x in data):
        return list(data)
    return None
