"""The order in which a model's tensors are joined into one vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Layout:
    """The names and shapes of the tensors that are trained, clipped and noised."""

    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> "Layout":
        """Take the floating-point arrays; integer ones, such as step counters, are not trained."""
        return cls({name: a.shape for name, a in arrays.items() if a.dtype.kind == "f"})

    @property
    def sizes(self) -> list[int]:
        """The number of coordinates in each tensor."""
        return [math.prod(shape) for shape in self.shapes.values()]

    def flatten(self, arrays: Mapping[str, NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
        """Join the tensors into a new vector."""
        return np.concatenate([arrays[name].ravel() for name in self.shapes], dtype=dtype)

    def split(self, vector: NDArray[Any]) -> Arrays:
        """Return views of a vector, one for each tensor."""
        parts = np.split(vector, np.cumsum(self.sizes)[:-1])
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(shape) for (name, shape), part in pairs}
