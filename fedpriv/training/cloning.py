"""Fresh copies of a model or a hook, several times faster than `copy.deepcopy` makes them."""

import copy
import functools
import io
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np
import torch

from fedpriv.training.own_code import is_own_code

Original = TypeVar("Original")

_CachedFunction: Any = type(functools.cache(print))
# How to make each kind of random generator from a seed.
_GENERATORS: dict[type, Callable[[int], Any]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
    torch.Generator: lambda seed: torch.Generator().manual_seed(seed),
}


class _StructurePickler(pickle.Pickler):
    """Pickles an object without its tensors, classes and functions, which go into `parts`."""

    parts: dict[int, Any]

    def persistent_id(self, part: Any) -> int | None:
        if not isinstance(part, torch.Tensor | type | types.FunctionType):
            return None
        self.parts[id(part)] = part
        return id(part)


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles the user's own functions, with their closures and the globals that they use."""

    parts: dict[int, Any]

    def persistent_id(self, part: Any) -> int | None:
        if not isinstance(part, torch.Tensor | type | types.ModuleType):
            return None
        self.parts[id(part)] = part
        return id(part)

    def reducer_override(self, part: Any) -> Any:
        if type(part) in _GENERATORS:  # or every user would draw the same numbers, in every round
            return _new_generator, (type(part),)
        if isinstance(part, _CachedFunction) and _has_own_module(
            part
        ):  # each copy gets an empty cache
            return _cached, (part.__wrapped__, part.cache_parameters())
        if not (isinstance(part, types.FunctionType) and _has_own_module(part)):
            return super().reducer_override(part)
        module = sys.modules[part.__module__]
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(part)
        finally:
            cloudpickle.unregister_pickle_by_value(module)


def _has_own_module(function: Any) -> bool:
    module = sys.modules.get(function.__module__)
    return module is not None and is_own_code(module)


def _new_generator(kind: type) -> Any:
    return _GENERATORS[kind](int(torch.randint(2**32, (), device="cpu")))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _StructureUnpickler(pickle.Unpickler):
    """Rebuilds the object, with copies of its tensors and the same classes and functions."""

    parts: dict[int, Any]
    copies: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        part = self.parts[key]
        return copy.deepcopy(part, self.copies) if isinstance(part, torch.Tensor) else part


class Cloner(Generic[Original]):
    """Pickles an object's structure once, and returns a deep copy of the object on each call."""

    def __init__(self, original: Original) -> None:
        self._original = original
        try:
            self._pickle(_StructurePickler)
        except Exception:  # such as a parametrised layer, which only deepcopy can copy
            self._structure = b""

    def _pickle(self, kind: type[_StructurePickler | _FunctionPickler]) -> None:
        pickler = kind(stream := io.BytesIO())
        self._parts = pickler.parts = {}
        pickler.dump(self._original)
        self._structure = stream.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._original,)

    def __call__(self, replaced: Iterable[tuple[torch.Tensor, torch.Tensor]] = ()) -> Original:
        """Return a copy, with the given (original, substitute) tensors exchanged."""
        copies = {id(original): substitute for original, substitute in replaced}
        if not self._structure:
            return copy.deepcopy(self._original, copies)
        unpickler = _StructureUnpickler(io.BytesIO(self._structure))
        unpickler.parts, unpickler.copies = self._parts, copies
        clone: Original = unpickler.load()
        return clone


class FunctionCloner(Cloner[Original]):
    """Copies functions too. Only classes and modules are shared between the copies."""

    def __init__(self, original: Original) -> None:
        self._original = original
        self._pickle(_FunctionPickler)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy travels by value. A worker would import the original, without later changes.
        return type(self), (self(),)

    @property
    def shared(self) -> list[Any]:
        """The classes and modules that the copies have in common."""
        return [part for part in self._parts.values() if not isinstance(part, torch.Tensor)]
