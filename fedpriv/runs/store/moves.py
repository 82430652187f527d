"""Telling a file that has moved from another file, for runs that continue in a new place.

A run folder holds no fingerprint of private data, so there are only the paths to go by.
"""

import glob
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedpriv.accounting.ledger import Ledger
from fedpriv.data import hub
from fedpriv.errors import InputError, warn
from fedpriv.runs.config.functions import short_name
from fedpriv.runs.config.settings import HOOK_SETTINGS, PATH_SETTINGS

Evidence = Callable[[Path, Path], bool]  # whether a new path holds what an old one did


def could_be_same(old: Path, new: Path) -> bool:
    """Accept a copy or a renamed file. That is enough where the user says that a run goes on."""
    return old.name == new.name or _is_gone(old)


def is_plainly_moved(old: Path, new: Path) -> bool:
    """Accept only a file that has kept its name and left its place."""
    return old.name == new.name and _is_gone(old)


def moved_paths(
    stored: Mapping[str, Any], given: Mapping[str, Any], evidence: Evidence = could_be_same
) -> dict[str, Any]:
    """Return the given paths and functions that stand, in a new place, for the stored ones."""
    moved = {}
    for name in PATH_SETTINGS:
        olds, news = _listed(stored.get(name)), _listed(given.get(name))
        if olds != news and len(olds) == len(news):
            pairs = zip(olds, news, strict=True)
            if all(old == new or _has_moved(old, new, evidence) for old, new in pairs):
                moved[name] = given[name]
    for name in HOOK_SETTINGS & given.keys() & stored.keys():
        if _is_same_function(stored[name], given[name]):
            moved[name] = given[name]
    if "ledger" in moved:
        _require_whole_ledger(Path(stored["ledger"]), Path(moved["ledger"]))
    return moved


def _is_same_function(old: str | None, new: str) -> bool:
    """Accept a function of the same name for one that was given in Python, and so has no path."""
    return old is not None and old.startswith("<") and old == short_name(new)


def _listed(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


def _has_moved(old: str, new: str, evidence: Evidence) -> bool:
    (before, old_task), (after, new_task) = _split(old), _split(new)
    are_files = before.is_absolute() and after.is_absolute()  # and no names, as on the Hub
    return are_files and old_task == new_task and evidence(before, after)


def _split(setting: str) -> tuple[Path, str]:
    """Return a setting's path, and the name of the Task in it if it is file.py:name."""
    path, marker, task = setting.removeprefix(hub.PREFIX).partition(".py:")
    return Path(path + marker.removesuffix(":")), task


def _is_gone(path: Path) -> bool:
    """Say whether nothing is left at a path, which may be a pattern."""
    return not path.exists() and not glob.glob(str(path), recursive=True)  # noqa: PTH207


def _require_whole_ledger(old: Path, new: Path) -> None:
    if not new.is_file():
        raise InputError(f"{new} is missing; move the shared ledger there, or leave out `ledger`.")
    if old.is_file() and not Ledger(new).covers(Ledger(old)):
        raise InputError(
            f"{new} lacks charges that {old} has, so it would understate the spent privacy. Copy "
            "the ledger again, and use only the copy from then on."
        )
    if old.is_file() and not old.samefile(new):
        warn(
            f"{old} is still there, and it will not see what is charged to {new}. Delete one of "
            "them, or each copy has all that is left of any cap."
        )
