"""Fresh copies of a model or a hook, several times faster than `copy.deepcopy` makes them."""

import copy
import io
import pickle
import types
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

Original = TypeVar("Original")


def copy_model(model: Original) -> Original:
    """Return a deep copy of a module, or a tuple with modules. Frozen weights are copied lazily."""
    return copy.deepcopy(model, _copies_on_write(_frozen_weights(model)))


def _frozen_weights(model: Any) -> list[nn.Parameter]:
    parts = model if isinstance(model, tuple) else [model]
    return [
        weight
        for module in parts
        if isinstance(module, nn.Module)
        for weight in module.parameters()
        if is_frozen_weight(weight)
    ]


def is_frozen_weight(item: Any) -> bool:
    """Say whether this is an ordinary parameter, dense and not empty, that is not trained."""
    if type(item) is not nn.Parameter or item.layout != torch.strided or item.is_quantized:
        return False
    return not item.requires_grad and item.numel() > 0


def reduce_to_buffer(weight: nn.Parameter) -> tuple[Any, ...]:
    """Return how to pickle a frozen weight as an array, whose bytes can travel apart."""
    content = weight.flatten().clone().view(torch.uint8).numpy()
    return _from_buffer, (content, weight.dtype, weight.shape)


def _from_buffer(content: NDArray[np.uint8], dtype: torch.dtype, shape: torch.Size) -> nn.Parameter:
    return nn.Parameter(torch.tensor(content).view(dtype).view(shape), requires_grad=False)


def _copies_on_write(weights: Iterable[nn.Parameter]) -> dict[int, Any]:
    """Return, by the id of each weight, a copy that takes no memory until it is written to.

    torch then moves the writer to memory of its own, whether the write comes through an in-place
    operation, `.data` or numpy. So a copy is as separate from the original as a real one.
    """
    copies = {}
    for weight in weights:
        if not weight.untyped_storage().resizable():
            continue  # a numpy array points into it, and would dangle if the weight moved
        with suppress(RuntimeError):  # memory that is not torch's own, such as a mapped file's
            copies[id(weight)] = nn.Parameter(torch._lazy_clone(weight), requires_grad=False)
    return copies


class _StructurePickler(pickle.Pickler):
    """Pickles an object without its tensors, classes and functions, which go into `parts`."""

    parts: dict[int, Any]

    def persistent_id(self, part: Any) -> int | None:
        if not isinstance(part, torch.Tensor | type | types.FunctionType):
            return None
        self.parts[id(part)] = part
        return id(part)


class _StructureUnpickler(pickle.Unpickler):
    """Rebuilds the object, with copies of its tensors and the same classes and functions."""

    parts: dict[int, Any]
    copies: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        if key in self.copies:
            return self.copies[key]
        part = self.parts[key]
        return copy.deepcopy(part, self.copies) if isinstance(part, torch.Tensor) else part


class Cloner(Generic[Original]):
    """Pickles an object's structure once, and returns a deep copy of the object on each call.

    If the object is a module or a tuple with modules, their frozen weights are copied on write.
    """

    _frozen: Sequence[nn.Parameter] = ()

    def __init__(self, original: Original) -> None:
        self._original, self._frozen = original, _frozen_weights(original)
        try:
            self._pickle(_StructurePickler)
        except Exception:  # such as a parametrised layer, which only deepcopy can copy
            self._structure = b""

    def _pickle(self, kind: Callable[[io.BytesIO], Any]) -> None:
        pickler = kind(stream := io.BytesIO())
        self._parts = pickler.parts = {}
        pickler.dump(self._original)
        self._structure = stream.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._original,)

    def __call__(self, replaced: Iterable[tuple[torch.Tensor, torch.Tensor]] = ()) -> Original:
        """Return a copy, with the given (original, substitute) tensors exchanged."""
        copies = {id(original): substitute for original, substitute in replaced}
        copies |= _copies_on_write(weight for weight in self._frozen if id(weight) not in copies)
        if not self._structure:
            return copy.deepcopy(self._original, copies)
        unpickler = _StructureUnpickler(io.BytesIO(self._structure))
        unpickler.parts, unpickler.copies = self._parts, copies
        clone: Original = unpickler.load()
        return clone


class FunctionCloner(Cloner[Original]):
    """Copies functions too. Only classes and modules are shared between the copies."""

    def __init__(self, original: Original) -> None:
        # Not at the top: training without hooks needs only torch and numpy.
        from fedpriv.training.function_pickler import FunctionPickler

        self._original = original
        self._pickle(FunctionPickler)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy travels by value. A worker would import the original, without later changes.
        return type(self), (self(),)

    @property
    def shared(self) -> list[Any]:
        """The classes and modules that the copies have in common."""
        return [part for part in self._parts.values() if not isinstance(part, torch.Tensor)]
