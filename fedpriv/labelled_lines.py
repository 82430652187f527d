"""Labelled lines, in which the commands print their results."""

from collections.abc import Iterable, Sequence

Row = tuple[str, str]  # a label, which may be empty, and its text


def format_rows(rows: Sequence[Row]) -> list[str]:
    """Return the lines with their texts aligned. None is wrapped, so a path can be copied."""
    width = max(len(label) for label, _ in rows) + 2
    return [label.ljust(width) + text for label, text in rows]


def format_result(rows: Sequence[Row], notes: Iterable[str], further: Iterable[str] = ()) -> str:
    """Return the rows, any further lines, and then the notes as a list."""
    return "\n".join(["", *format_rows(rows), *further, "", *(f"- {note}" for note in notes)])
