"""Labelled lines and tables, in which the commands print their results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Row = tuple[str, str]  # a label, which may be empty, and its text


@dataclass(frozen=True)
class Table:
    """Cells of plain text, for a terminal or a page."""

    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        """Return it in aligned columns."""
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_rows(rows: Sequence[Row]) -> list[str]:
    """Return the lines with their texts aligned. None is wrapped, so a path can be copied."""
    width = max(len(label) for label, _ in rows) + 2
    return [label.ljust(width) + text for label, text in rows]


def format_result(rows: Sequence[Row], notes: Iterable[str], further: Iterable[str] = ()) -> str:
    """Return the rows, any further lines, and then the notes as a list."""
    return "\n".join(["", *format_rows(rows), *further, "", *(f"- {note}" for note in notes)])


def format_duration(seconds: float) -> str:
    """Return a time to two digits in a fitting unit, such as "12 minutes"."""
    units = ((86_400, "days"), (3600, "hours"), (60, "minutes"))
    size, unit = next((unit for unit in units if seconds >= 1.5 * unit[0]), (1, "seconds"))
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"
