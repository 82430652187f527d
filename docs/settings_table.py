"""Rewrite what is generated from the settings: python docs/settings_table.py

That is the table in configuration.md, and the keywords' types in fedpriv/api/keywords.py.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from fedpriv.cli.options import choices_of
from fedpriv.reports.results import format_value
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import (
    FIELDS,
    GROUP_OF,
    HOOK_SETTINGS,
    PATH_SETTINGS,
    PRETRAINING_ONLY,
    names_with,
)
from fedpriv.runs.simulation import DATASET_SETTINGS
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.registry import family_for, presets

_START = "<!-- settings_table.py writes this table. -->\n"
_END = "<!-- The table ends here. -->\n"
# What selects each column's defaults. Only the presence of a model or a task matters.
_COLUMNS: dict[str, dict[str, Any]] = {
    **{name: {"preset": name} for name in presets()},
    "fine-tune": {"model": "any"},
    "Task": {"task": "any"},
}
_KEYWORDS = '''"""The settings as typed keywords. docs/settings_table.py writes this file."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

PathName = str | os.PathLike[str]
Phase = str | Mapping[str, Any]


class Dataset(Protocol):
    """A datasets.Dataset."""

    @property
    def column_names(self) -> Any:
        """The names of its columns."""


# fmt: off
class SettingKeywords(TypedDict, total=False):
    """None leaves a setting to the configuration file, the preset or its default."""

'''


def with_table(page: str) -> str:
    """Return the page with a new table between its markers."""
    before, after = page.partition(_START)[0], page.partition(_END)[2]
    return before + _START + "\n" + "".join(_lines()) + "\n" + _END + after


def _lines() -> Iterator[str]:
    defaults = [(given, complete(given).flat()) for given in _COLUMNS.values()]
    yield _line("Setting", "Description", *(f"`{column}`" for column in _COLUMNS))
    yield "|---" * (2 + len(_COLUMNS)) + "|\n"
    for heading, names in itertools.groupby(FIELDS, lambda name: GROUP_OF[name].heading):
        yield _line(f"**{heading}**", "", *("" for _ in _COLUMNS))
        for name in names:
            description = FIELDS[name].description or ""
            if choices := choices_of(name):
                description = f"{', '.join(f'`{choice}`' for choice in choices)}. {description}"
            cells = (_cell(name, given, values[name]) for given, values in defaults)
            yield _line(f"`{name}`", description, *cells)


def _cell(name: str, given: dict[str, Any], value: Any) -> str:
    if name in names_with(Trait.OF_TASK) - family_for(given).settings:
        return "–"
    return "" if value == "any" else format_value(value)


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def keywords_module() -> str:
    """Return the source of fedpriv/api/keywords.py."""
    others = {"task", *PRETRAINING_ONLY}  # the task is an argument of its own
    names = (name for name in FIELDS if name not in others)
    return _KEYWORDS + "".join(f"    {name}: {' | '.join(_accepted(name))}\n" for name in names)


def _accepted(name: str) -> list[str]:
    """Return the types that a keyword takes, which are more than the setting is stored as."""
    kinds = list(_spelt(FIELDS[name].annotation))
    if name in HOOK_SETTINGS:
        kinds = ["str", "Callable[..., Any]"]
    elif name in PATH_SETTINGS | {"out"}:
        kinds = [kind.replace("str", "PathName") for kind in kinds]
    if name in DATASET_SETTINGS:
        kinds.append("Dataset")
    if "coerce_numbers_to_str=True" in repr(FIELDS[name]):
        kinds.append("int")
    if name == "classes":
        kinds.append("Sequence[str | int]")
    return [*dict.fromkeys(kinds), "None"]


def _spelt(kind: Any) -> Iterator[str]:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        yield from itertools.chain.from_iterable(map(_spelt, parts))
    elif origin is Annotated:
        yield from _spelt(parts[0])
    elif origin is Literal:
        yield from (f"Literal{json.dumps(parts)}", "str")  # a variable may hold the choice
    elif origin is list:  # a single item may stand for a list
        item = " | ".join(_spelt(parts[0]))
        yield from (item, f"Sequence[{item}]")
    elif kind is not NoneType:
        yield kind.__name__


if __name__ == "__main__":
    path = Path(__file__).with_name("configuration.md")
    path.write_text(with_table(path.read_text("utf-8")), "utf-8")
    (path.parents[1] / "fedpriv/api/keywords.py").write_text(keywords_module(), "utf-8")
