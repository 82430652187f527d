"""Layering flags over a TOML file over a preset, with errors that name the remedy."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedpriv.data import hub
from fedpriv.data.encoding import decode
from fedpriv.data.word_lists import require_language
from fedpriv.errors import InputError
from fedpriv.runs.presets import PRESETS, WHOLE_MODEL_SERVER_LR
from fedpriv.runs.settings import LSTM_ONLY, NAMED_VOCABULARIES, TEXT_ONLY, Settings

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
        _refuse(given, TEXT_ONLY, "the built-in next-word model", "with your own Task")
        return validate(_overlay(base, given))
    pretrained = given.get("model") is not None
    preset = given.get("preset", "fine-tune" if pretrained else "quick")
    if pretrained != (preset == "fine-tune"):
        raise InputError("`model` and the fine-tune `preset` go together; give `model` alone.")
    if pretrained:
        _refuse(given, LSTM_ONLY, "the LSTM", "with a pretrained `model`")
    else:
        _refuse(given, {"lora_rank"}, "a pretrained `model`", "with the LSTM")
    require_language(given.get("language", "en"))
    base = _overlay(base, {"preset": preset, **PRESETS[preset]})
    if pretrained and given.get("lora_rank") is None:
        base["server_lr"] = WHOLE_MODEL_SERVER_LR
    # These values of the preset suit only its own choice of another setting.
    if given.get("server_optimizer", base.get("server_optimizer")) != base.get("server_optimizer"):
        base.pop("server_lr", None)
    if given.get("vocabulary", "public") not in NAMED_VOCABULARIES:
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
    if values.get("ray_address") is not None and values.get("workers") == 0:
        raise InputError("`workers` 0 trains in this process; leave it out to use `ray_address`.")
    try:
        return Settings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        remedy = first["msg"].replace("Input should", "it should")
        raise InputError(f"`{first['loc'][0]}` is {first['input']!r}; {remedy}.") from None


def _refuse(given: Mapping[str, Any], names: set[str], owner: str, when: str) -> None:
    for name in sorted(names & set(given)):
        if given[name] != Settings.model_fields[name].default:
            raise InputError(f"`{name}` belongs to {owner}; leave it out {when}.")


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

    def locate_data(item: Any) -> Any:
        if isinstance(item, str) and (item.startswith(hub.PREFIX) or hub.is_hub_id(item, folder)):
            name = item.removeprefix(hub.PREFIX)
            return hub.PREFIX + (locate(name) if (folder / name).exists() else name)
        return locate(item)

    if "data" in given:
        several = isinstance(given["data"], list | tuple)
        given["data"] = list(map(locate_data, given["data"] if several else [given["data"]]))
    for name, value in given.items():
        if _is_path(name, value, folder):
            given[name] = locate(value)
    return validate(given).model_dump(exclude_unset=True)


def _is_path(name: str, value: Any, folder: Path) -> bool:
    """Say whether a setting holds a path; three of them may hold a name instead."""
    if name == "vocabulary":
        return value not in NAMED_VOCABULARIES
    if name == "task":
        return ".py:" in str(value)
    if name == "model":
        return not isinstance(value, str) or (folder / Path(value).expanduser()).is_dir()
    return name in ("init", "out")


def _read_toml(path: Path) -> dict[str, Any]:
    """Read top-level keys. Tables may group them, and hyphens may stand for underscores."""
    try:
        with path.open("rb") as file:
            document = tomllib.loads(
                "\n".join(line.rstrip("\r\n") for line in decode(file, name=str(path)))
            )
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
