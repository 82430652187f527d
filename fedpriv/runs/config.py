"""Layering flags over a TOML file over a preset, with errors that name the remedy."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedpriv.data.encoding import decode
from fedpriv.errors import InputError
from fedpriv.runs.presets import PRESETS
from fedpriv.runs.settings import TEXT_ONLY, Settings

_RIVALS = ("noise_multiplier", "epsilon")
_DEFAULT_EPSILON = 8.0


def gather(config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated settings that the user gave, with paths made absolute."""
    from_file = {} if config is None else _clean(_read_toml(Path(config)), Path(config).parent)
    return _overlay(from_file, _clean(flags, Path.cwd()))


def complete(given: Mapping[str, Any], *, own_task: bool) -> Settings:
    """Fill in what the user left open, from the preset unless they brought their own Task."""
    base: dict[str, Any] = {"epsilon": _DEFAULT_EPSILON}
    if own_task:
        if misplaced := sorted(TEXT_ONLY & set(given)):
            raise InputError(
                f"`{misplaced[0]}` belongs to the built-in next-word model; leave it out when "
                "you pass your own Task."
            )
        return validate(_overlay(base, given))
    preset = given.get("preset", "quick")
    base = _overlay(base, {"preset": preset, **PRESETS[preset]})
    # These values of the preset suit only its own choice of another setting.
    if given.get("server_optimizer", base.get("server_optimizer")) != base.get("server_optimizer"):
        base.pop("server_lr", None)
    if given.get("vocabulary", "public") != "public":
        del base["vocabulary_size"]
    if "weight_cap" in base:
        base["weight_cap"] = min(base["weight_cap"], given.get("tokens_per_user", float("inf")))
    return validate(_overlay(base, given))


def validate(values: Mapping[str, Any]) -> Settings:
    """Return settings with these values, or say which one is wrong."""
    for name, value in values.items():
        if name not in Settings.model_fields:
            (nearest,) = difflib.get_close_matches(name, Settings.model_fields, n=1, cutoff=0)
            raise InputError(f"There is no setting {name!r}; did you mean {nearest!r}?")
        if isinstance(value, bool) and Settings.model_fields[name].annotation is not bool:
            raise InputError(f"`{name}` is {value}, but it is not a switch; give it a value.")
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        remedy = first["msg"].replace("Input should", "it should")
        raise InputError(f"`{first['loc'][0]}` is {first['input']!r}; {remedy}.") from None


def _overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    cleared = _RIVALS if any(name in upper for name in _RIVALS) else ()
    return {name: value for name, value in lower.items() if name not in cleared} | dict(upper)


def _clean(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    known = Settings.model_fields
    given = {name: v for name, v in values.items() if v is not None or name not in known}
    if all(name in given for name in _RIVALS):
        raise InputError("Give `noise_multiplier` or `epsilon`, not both: each decides the other.")

    def locate(path: Any) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        return os.path.normpath(folder.absolute() / Path(path).expanduser())

    if "data" in given:
        several = isinstance(given["data"], list | tuple)
        given["data"] = [locate(path) for path in (given["data"] if several else [given["data"]])]
    for name in ("init", "out", "vocabulary"):
        if name in given and (name, given[name]) != ("vocabulary", "public"):
            given[name] = locate(given[name])
    return validate(given).model_dump(exclude_unset=True)


def _read_toml(path: Path) -> dict[str, Any]:
    """Read top-level keys. Tables may group them, and hyphens may stand for underscores."""
    try:
        with path.open("rb") as file:
            document = tomllib.loads("\n".join(line.rstrip("\r\n") for line in decode(file)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a TOML file.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write lines such as rounds = 100 and "
            "algorithm = 'fedsgd'; data files go after `data`."
        ) from None
    values: dict[str, Any] = {}
    for key, entry in document.items():
        for spelling, value in (entry if isinstance(entry, dict) else {key: entry}).items():
            name = spelling.replace("-", "_")
            if name in values:
                raise InputError(f"{path} sets {name!r} twice; keep one.")
            values[name] = value
    return values
