"""Layering flags over a TOML file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.data import hub
from fedpriv.errors import InputError
from fedpriv.runs.config.groups import NAMED_VOCABULARIES
from fedpriv.runs.config.settings import (
    DATA_SETTINGS,
    FIELDS,
    HOOK_SETTINGS,
    NOISE_SETTINGS,
    PATH_SETTINGS,
    Settings,
)
from fedpriv.runs.config.toml_files import flatten, read_toml


def gather(config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated settings that the user gave, with paths made absolute."""
    from_file = {}
    if config is not None:
        path = Path(config)
        from_file = clean(flatten(read_toml(path), path), path.parent)
    return overlay(from_file, clean(flags, Path.cwd()))


def overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Return `lower` overridden by `upper`, whose way of giving the noise clears the others."""
    cleared = NOISE_SETTINGS if any(name in upper for name in NOISE_SETTINGS) else ()
    return {name: value for name, value in lower.items() if name not in cleared} | dict(upper)


def clean(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return one layer's validated settings, with paths that start from `folder` made absolute."""
    given = {name: v for name, v in values.items() if v is not None or name not in FIELDS}
    if len(rivals := [name for name in FIELDS if name in NOISE_SETTINGS & given.keys()]) > 1:
        raise InputError(f"Give `{rivals[0]}` or `{rivals[1]}`, not both: each decides the other.")
    if isinstance(given.get("schedule"), str | dict):
        given["schedule"] = [given["schedule"]]

    def locate(path: Any) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        return os.path.normpath(folder.absolute() / os.path.expanduser(path))

    def locate_data(item: Any) -> Any:
        if isinstance(item, str) and (item.startswith(hub.PREFIX) or hub.is_hub_id(item, folder)):
            name = item.removeprefix(hub.PREFIX)
            return hub.PREFIX + (locate(name) if (folder / name).exists() else name)
        return locate(item)

    for name in given.keys() & DATA_SETTINGS:
        several = isinstance(given[name], list | tuple)
        given[name] = list(map(locate_data, given[name] if several else [given[name]]))
    for name, value in given.items():
        if _is_path(name, value, folder):
            given[name] = locate(value)
    return Settings.from_flat(given).flat(given)


def _is_path(name: str, value: Any, folder: Path) -> bool:
    """Say whether a setting holds a path; some may hold a name instead."""
    if name == "vocabulary":
        return not isinstance(value, str) or value not in NAMED_VOCABULARIES
    if name == "task" or name in HOOK_SETTINGS:
        return ".py:" in str(value) and not callable(value)
    if name in ("model", "teacher"):
        return not isinstance(value, str) or (folder / os.path.expanduser(value)).is_dir()
    return name == "out" or name in PATH_SETTINGS - DATA_SETTINGS
