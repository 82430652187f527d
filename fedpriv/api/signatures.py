"""Showing the settings in help() and in a notebook's completion. Type checkers read `keywords`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from fedpriv.api.keywords import SettingKeywords
from fedpriv.runs.config.settings import FIELDS

Function = TypeVar("Function", bound=Callable[..., Any])


def listing_settings(function: Function) -> Function:
    """Give a function that takes **settings a keyword and a line of help for each of them."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    names = [name for name in FIELDS if name in SettingKeywords.__annotations__]
    keywords = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in names]
    parameters = [*own, *keywords, rest.replace(annotation=rest.empty)]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    lines = [f"    {name}: {FIELDS[name].description}" for name in names]
    heading = "Settings (None leaves one to `config`, the preset or its default):"
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", heading, *lines])
    return function
