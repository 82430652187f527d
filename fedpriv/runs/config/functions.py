"""Settings that hold the user's own code: as module:name or file.py:name, or as a function."""

import importlib
import sys
from collections.abc import Callable, Collection
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from fedpriv.errors import InputError


class PythonFunction(str):
    """A function as the value of a setting. It compares, prints and is stored as <its name>,
    with the keywords of a functools.partial.

    Settings can so be layered and varied as ever, and no file ever holds code.
    """

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "PythonFunction":
        """Return the value that carries a function."""
        named = function.func if isinstance(function, partial) else function
        name = getattr(named, "__name__", type(named).__name__)
        keywords = function.keywords if isinstance(function, partial) else {}
        shown = (f"{key}={v!r}" for key, v in keywords.items() if isinstance(v, Number | str))
        value = cls(f"<{' '.join([name.strip('<>'), *shown])}>")
        value.function = function
        return value


class AcceptsFunction:
    """Marks a field of text that takes a function, the name of one, or one of some `choices`."""

    def __init__(self, choices: Collection[str] = ()) -> None:
        self.choices = list(choices)

    def __get_pydantic_core_schema__(self, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(self._validate)

    def _validate(self, value: Any) -> str | None:
        if callable(value):
            return PythonFunction.of(value)
        if value is None and not self.choices:
            return None
        if isinstance(value, str) and (value in self.choices or names_function(value)):
            return value
        choose = f"choose one of {', '.join(self.choices)}, or " if self.choices else ""
        raise ValueError(f"{choose}give a function, as module:name or file.py:name")


def names_function(value: str | None) -> bool:
    """Say whether a setting's value stands for a function, rather than for a built-in choice."""
    return value is not None and (":" in value or value.startswith("<"))


def short_name(value: str) -> str:
    """Return a function's name, which is the same on every machine, or a built-in choice."""
    if value.startswith("<") or not names_function(value):
        return value
    return f"<{value.rpartition(':')[2]}>"


def load_function(setting: str, value: str) -> Callable[..., Any]:
    """Return the function that a setting carries or names."""
    if isinstance(value, PythonFunction):
        return value.function
    if value.startswith("<"):
        raise InputError(
            f"`{setting}` was the Python function {value}, and no file stores code. Give it again."
        )
    try:
        function: Callable[..., Any] = import_named(setting, value)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"`{setting}` {value} cannot be loaded: {error!r}. It must name a function in a "
            "module that imports from here."
        ) from error
    if not callable(function):
        raise InputError(f"`{setting}` {value} is a {type(function).__name__}; name a function.")
    return function


def import_named(setting: str, reference: str) -> Any:
    """Return what module:name or file.py:name refers to."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"`{setting}` is {reference!r}; write module:name or file.py:name.")
    is_file = place.endswith(".py")
    folder, module = (Path(place).parent, Path(place).stem) if is_file else (Path.cwd(), place)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))  # and so on the workers' path too
    importlib.invalidate_caches()
    loaded = importlib.import_module(module)
    if is_file and Path(loaded.__file__ or "").resolve() != Path(place).resolve():
        raise ImportError(f"the name {module!r} belongs to another module; rename the file")
    return getattr(loaded, name)
