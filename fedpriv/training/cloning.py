"""Fresh copies of a model, several times faster than `copy.deepcopy` makes them."""

import copy
import io
import pickle
import types
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch

Original = TypeVar("Original")


class _Outliner(pickle.Pickler):
    """Writes an object's structure, and sets its tensors and its code aside in `parts`."""

    parts: dict[int, Any]

    def persistent_id(self, part: Any) -> int | None:
        if not isinstance(part, torch.Tensor | type | types.FunctionType):
            return None
        self.parts[id(part)] = part
        return id(part)


class _Builder(pickle.Unpickler):
    """Follows an outline, copying the tensors and sharing the code."""

    parts: dict[int, Any]
    copies: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        part = self.parts[key]
        return copy.deepcopy(part, self.copies) if isinstance(part, torch.Tensor) else part


class Cloner(Generic[Original]):
    """Takes an object apart once, in memory, and builds a copy from the parts on every call."""

    def __init__(self, original: Original) -> None:
        self._original, stream = original, io.BytesIO()
        outliner = _Outliner(stream)
        self._parts = outliner.parts = {}
        try:
            outliner.dump(original)
            self._outline = stream.getvalue()
        except Exception:  # such as a parametrised layer, which only deepcopy can copy
            self._outline = b""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._original,)

    def __call__(self, replaced: Iterable[tuple[torch.Tensor, torch.Tensor]] = ()) -> Original:
        """Return a copy, with the given (original, substitute) tensors exchanged."""
        copies = {id(original): substitute for original, substitute in replaced}
        if not self._outline:
            return copy.deepcopy(self._original, copies)
        builder = _Builder(io.BytesIO(self._outline))
        builder.parts, builder.copies = self._parts, copies
        clone: Original = builder.load()
        return clone
