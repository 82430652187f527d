"""Pickling a user's own functions by value, so that every copy has its own state."""

import functools
import random
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch

from fedpriv.training.own_code import is_own_code

_CachedFunction: Any = type(functools.cache(print))
# How to make each kind of random generator from a seed.
_GENERATORS: dict[type, Callable[[int], Any]] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
    torch.Generator: lambda seed: torch.Generator().manual_seed(seed),
}


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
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
