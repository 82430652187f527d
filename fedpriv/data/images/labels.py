"""Labels as files have them, and the classes that a model tells apart."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from fedpriv.errors import InputError, shown

MOST_CLASSES = 25_000


class Label(NamedTuple):
    """A class by its number, by its name, or with ClassLabel metadata by both."""

    number: int | None
    name: str | None


def read_label(cell: object, names: Sequence[str] | None, source: str) -> Label | None:
    """Return the label in a cell, or None for an example that has none."""
    if cell is None or cell != cell or (names is not None and cell == -1):
        return None
    if isinstance(cell, str):
        return Label(None, cell.strip()) if cell.strip() else None
    limit = MOST_CLASSES if names is None else len(names)
    if isinstance(cell, int | float | Decimal) and 0 <= cell < limit and cell == int(cell):
        return Label(int(cell), None if names is None else names[int(cell)])
    raise InputError(
        f"{source} has the label {shown(cell)}. Labels must be names, or whole numbers from 0 to "
        f"{limit - 1:,}; mend them, or choose another `label_column`."
    )


def parse_classes(text: str | None) -> list[str] | None:
    """Return the classes that the setting declares. Those of a count are named 0, 1 and so on."""
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if text.isdecimal() and len(text) < 9:
        names = numbered(min(int(text), MOST_CLASSES + 1))
    if not 2 <= len(set(names)) == len(names) <= MOST_CLASSES or "" in names:
        raise InputError(
            f"`classes` is {shown(text)}; give a number from 2 to {MOST_CLASSES:,}, or different "
            "names with commas between, such as cat,dog."
        )
    return names


def numbered(count: int) -> list[str]:
    """Return the names of classes that have only numbers."""
    return list(map(str, range(count)))


def found_classes(labels: Iterable[Label]) -> list[str]:
    """Return classes that cover these labels. They reveal which labels occur."""
    labels = list(labels)
    numbers = [label.number or 0 for label in labels if label.name is None]
    first = numbered(max(numbers, default=-1) + 1)
    names = {label.name for label in labels if label.name is not None} - set(first)
    classes = first + sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name))
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"The labels make {len(classes):,} classes, and it takes from 2 to {MOST_CLASSES:,}. "
            "Check `label_column`, or declare `classes`."
        )
    return classes


def class_numbers(labels: Iterable[Label], classes: Sequence[str]) -> list[int]:
    """Return each label's place among the classes: by name, or if one side has none, by number."""
    places = {name: place for place, name in enumerate(classes)}
    has_names = list(classes) != numbered(len(classes))
    found = []
    for number, name in labels:
        by_name = name is not None and (has_names or number is None or name in places)
        place = places.get(str(name)) if by_name else number
        if place is None or place >= len(classes):
            listed = ", ".join(classes[:5]) + (", …" if len(classes) > 5 else "")
            raise InputError(
                f"The label {shown(name if by_name else number)} is not among the model's "
                f"{len(classes):,} classes ({listed}). Check `label_column` and `classes`, which "
                "also takes names."
            )
        found.append(place)
    return found
