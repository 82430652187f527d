"""Labels as files have them, and the classes that a model tells apart."""

import re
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
    least, limit = (-(2**53), 2**53) if names is None else (0, len(names))
    if isinstance(cell, int | float | Decimal) and least <= cell < limit and cell == int(cell):
        return Label(int(cell), None if names is None else names[int(cell)])
    numbers = "whole numbers" if names is None else f"whole numbers from 0 to {limit - 1:,}"
    raise InputError(
        f"{source} has the label {shown(cell)}. Labels must be names, or {numbers}; mend them, or "
        "choose another `label_column`."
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
    if odd := [number for number in numbers if not 0 <= number < MOST_CLASSES]:
        raise InputError(
            f"The data have the label {odd[0]}, which is not from 0 to {MOST_CLASSES - 1:,}. If it "
            "is a class, list them all as `classes`, such as -1,0,1; otherwise remove those rows, "
            "or choose another `label_column`."
        )
    first = numbered(max(numbers, default=-1) + 1)
    names = {label.name for label in labels if label.name is not None} - set(first)
    classes = first + sorted(names, key=lambda name: (len(name) if name.isdecimal() else 0, name))
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(
            f"The labels make {len(classes):,} classes, and it takes from 2 to {MOST_CLASSES:,}. "
            "Check `label_column`, or declare `classes`."
        )
    return classes


def class_numbers(
    labels: Iterable[Label], classes: Sequence[str], names: Sequence[str] | None = None
) -> list[int]:
    """Return each label's place among the classes: by name, or if one side has none, by number.

    `names` are the data's ClassLabel names. Which labels occur never moves another's place.
    """
    places = {name: place for place, name in enumerate(classes)}
    has_names, ignores_names = list(classes) != numbered(len(classes)), _hides(classes, names)
    by_number = _places_of_numbers(classes)
    found, taken = [], dict[int, str]()
    for number, name in labels:
        is_known = has_names or (name in places and not ignores_names)
        by_name = number is None or (name is not None and is_known)
        place = places.get(str(name)) if by_name else by_number.get(number or 0)
        if place is None:
            listed = ", ".join(classes[:5]) + (", …" if len(classes) > 5 else "")
            raise InputError(
                f"The label {shown(name if by_name else number)} is not among the model's "
                f"{len(classes):,} classes ({listed}). Check `label_column` and `classes`, which "
                "also takes names."
            )
        if number is not None and name is not None and taken.setdefault(place, name) != name:
            raise _numbered_differently()
        found.append(place)
    return found


def require_same_numbers(
    names: Sequence[str] | None, others: Sequence[str] | None, classes: Sequence[str]
) -> None:
    """Refuse two lists of ClassLabel names whose numbers would stand for different classes."""
    is_by_number = _hides(classes, names) or _hides(classes, others)
    if is_by_number and any(a != b for a, b in zip(names or (), others or (), strict=False)):
        raise _numbered_differently()


def _hides(classes: Sequence[str], names: Sequence[str] | None) -> bool:
    """Say whether the classes are a count that stands in for these ClassLabel names."""
    return list(classes) == numbered(len(classes)) and not set(names or ()) <= set(classes)


def _places_of_numbers(classes: Sequence[str]) -> dict[int, int]:
    """A number is the class of that name if the names are numbers out of place, as 1,2,3 are."""
    named = {int(x): place for place, x in enumerate(classes) if re.fullmatch(r"[-+]?\d{1,16}", x)}
    if any(number != place for number, place in named.items()):
        return named
    return {place: place for place in range(len(classes))}


def _numbered_differently() -> InputError:
    return InputError(
        "The files give the same numbers to different ClassLabel names, so a number of `classes` "
        "cannot match them. Declare the names, or cast the labels to one ClassLabel."
    )
