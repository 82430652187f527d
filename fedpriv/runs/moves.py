"""Telling a file that has moved from another file, for runs that continue in a new place.

A run folder holds no fingerprint of private data, so the paths themselves are all there is to go by.
"""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.accounting.ledger import Ledger
from fedpriv.data import hub
from fedpriv.errors import InputError

PATH_SETTINGS = ("data", "public_data", "ledger", "vocabulary", "init", "basis", "task", "model")


def moved_paths(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given paths that name, in a new place, what the stored ones did."""
    moved = {
        name: given[name]
        for name in PATH_SETTINGS
        if name in given and stored.get(name) and _have_moved(stored[name], given[name])
    }
    if "ledger" in moved:
        _require_whole_ledger(Path(stored["ledger"]), Path(moved["ledger"]))
    return moved


def _have_moved(old: str | list[str], new: str | list[str]) -> bool:
    olds, news = ([paths] if isinstance(paths, str) else paths for paths in (old, new))
    return old != new and len(olds) == len(news) and all(map(_is_same_file, olds, news))


def _is_same_file(old: str, new: str) -> bool:
    """Say whether a path is unchanged, ends in the same name, or replaces one that is gone."""
    before, after = (Path(_without_markers(path)) for path in (old, new))
    if not (before.is_absolute() and after.is_absolute()):  # a name, such as a model's on the Hub
        return old == new
    if old.partition(".py:")[2] != new.partition(".py:")[2]:  # another Task in the file
        return False
    return before.name == after.name or not (before.exists() or glob.glob(str(before)))


def _without_markers(path: str) -> str:
    file, marker, _ = path.removeprefix(hub.PREFIX).partition(".py:")
    return file + marker.removesuffix(":")


def _require_whole_ledger(old: Path, new: Path) -> None:
    if not new.is_file():
        raise InputError(f"{new} is missing; move the shared ledger there, or leave out `ledger`.")
    if old.is_file() and not Ledger(new).covers(Ledger(old)):
        raise InputError(
            f"{new} lacks charges that {old} has, so it would understate the spent privacy. Copy "
            "the ledger again, and use only the copy from then on."
        )
