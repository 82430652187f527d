"""Recognising the channels-last layout, and noticing where a model could tell it from the usual."""

from typing import Any

import torch
from torch import Tensor

# Each returns a view or a copy, depending on the layout.
RESHAPES = (
    Tensor.contiguous,
    Tensor.flatten,
    Tensor.ravel,
    Tensor.reshape,
    Tensor.reshape_as,
    torch.flatten,
    torch.ravel,
    torch.reshape,
)


def is_channels_last(tensor: Tensor) -> bool:
    """Say whether the tensor is dense with its channels last, and not also in the usual layout."""
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def in_usual_layout(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call the function on a contiguous copy, if the tensor has its channels last."""
    return function(tensor.contiguous() if is_channels_last(tensor) else tensor, *args, **kwargs)


class ReshapedTensors:
    """Watches the inputs and results of reshapes for writes in place.

    A write to one reaches the other through a view, but not through a copy. So it can have
    another effect in the channels-last layout, and whether it does may depend on the data.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, int]] = []  # each with its count of writes

    def reshape(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call one of `RESHAPES`."""
        return self._watch(tensor, function(tensor, *args, **kwargs))

    def view(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call `view`, which can join channels with pixels only in the usual layout."""
        return self._watch(tensor, in_usual_layout(function, tensor, *args, **kwargs))

    def require_unwritten(self) -> None:
        """Raise if any of the tensors has been written to since its reshape."""
        if any(tensor._version != writes for tensor, writes in self._watched):
            raise NotImplementedError("the model writes to a reshaped tensor")

    def _watch(self, source: Tensor, result: Tensor) -> Tensor:
        if source.ndim > 1 and source.shape[2:] != (1, 1):  # or the layouts are the same
            for tensor in (source, result):
                counter = tensor.detach()
                counter.data = tensor.new_empty(0)  # frees the memory, and still counts the writes
                self._watched.append((counter, counter._version))
        return result
