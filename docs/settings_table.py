"""Rewrite the table of settings in configuration.md: python docs/settings_table.py"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedpriv.cli.options import choices_of
from fedpriv.reports.results import format_value
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import FIELDS, GROUP_OF, names_with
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


if __name__ == "__main__":
    path = Path(__file__).with_name("configuration.md")
    path.write_text(with_table(path.read_text("utf-8")), "utf-8")
