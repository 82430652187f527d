"""Layering flags over a TOML file over a preset, with errors that name the remedy."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedpriv.data import hub
from fedpriv.data.word_lists import require_language
from fedpriv.errors import InputError, shown
from fedpriv.runs.config.conflicts import refuse_conflicts
from fedpriv.runs.config.settings import (
    LSTM_ONLY,
    NAMED_VOCABULARIES,
    NOISE_SETTINGS,
    TEXT_ONLY,
    Settings,
)
from fedpriv.runs.config.toml_files import flatten, read_toml
from fedpriv.runs.tasks.text.presets import (
    PRESETS,
    QUICK_AFTER_PUBLIC,
    QUICK_FTRL,
    QUICK_TUNED,
    WHOLE_MODEL_SERVER_LR,
)

_DEFAULT_EPSILON = 8.0


def gather(config: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated settings that the user gave, with paths made absolute."""
    from_file = {}
    if config is not None:
        path = Path(config)
        from_file = clean(flatten(read_toml(path), path), path.parent)
    return overlay(from_file, clean(flags, Path.cwd()))


def complete(given: Mapping[str, Any], *, own_task: bool, after_public: bool = False) -> Settings:
    """Fill in what the user left open, from the preset unless they brought their own Task.

    `after_public` says that `init` names a model that has learnt from public data.
    """
    base: dict[str, Any] = {"epsilon": _DEFAULT_EPSILON}
    if given.get("clipping") in ("adaptive", "none"):
        base["clip_every_batch"] = False
    if own_task:
        _refuse(given, TEXT_ONLY, "the built-in next-word model", "with your own Task")
        return refuse_conflicts(validate(overlay(base, given)))
    pretrained = given.get("model") is not None
    preset = given.get("preset", "fine-tune" if pretrained else "quick")
    if pretrained != (preset == "fine-tune"):
        raise InputError("`model` and the fine-tune `preset` go together; give `model` alone.")
    if pretrained:
        _refuse(given, LSTM_ONLY, "the LSTM", "with a pretrained `model`")
    else:
        _refuse(given, {"lora_rank"}, "a pretrained `model`", "with the LSTM")
    require_language(given.get("language", "en"))
    base = overlay(base, {"preset": preset, **PRESETS[preset]})
    if preset == "quick":
        base |= QUICK_TUNED[given.get("algorithm", "fedavg"), True]
        if given.get("mechanism") == "ftrl":
            base |= QUICK_FTRL
        else:
            base |= _quick_with_public(validate(overlay(base, given)), after_public)
    if pretrained and given.get("lora_rank") is None:
        base["server_lr"] = WHOLE_MODEL_SERVER_LR
    # These values of the preset suit only its own choice of another setting.
    if given.get("server_optimizer", base.get("server_optimizer")) != base.get("server_optimizer"):
        base.pop("server_lr", None)
        base.pop("public_server_lr", None)
    if given.get("vocabulary", "public") not in NAMED_VOCABULARIES:
        del base["vocabulary_size"]
    if "weight_cap" in base:
        base["weight_cap"] = min(base["weight_cap"], given.get("tokens_per_user", float("inf")))
    return refuse_conflicts(validate(overlay(base, given)))


def _quick_with_public(settings: Settings, after_public: bool) -> dict[str, Any]:
    rates = {"public_server_lr": QUICK_TUNED[settings.algorithm, False]["server_lr"]}
    noiseless = 0 in (settings.noise_multiplier, settings.noise_std)
    if (after_public or settings.trains_public_first(settings.names_public)) and not noiseless:
        rates["server_lr"] = QUICK_AFTER_PUBLIC["own users" if settings.public_users else "other"]
    return rates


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
        if first["loc"][0] == "schedule":
            raise InputError(
                f"`schedule` is {values['schedule']!r}; give a round after the first and what "
                "changes from it on, such as 80:clip_norm=0.1,noise_multiplier=2."
            ) from None
        remedy = first["msg"].replace("Input should", "it should")
        if first["loc"][0] in ("data", "public_data"):
            remedy = (
                "give a path. `data` also takes a datasets.Dataset, as "
                "datasets.Dataset.from_pandas(frame) makes of a DataFrame"
            )
        raise InputError(f"`{first['loc'][0]}` is {shown(first['input'])}; {remedy}.") from None


def _refuse(given: Mapping[str, Any], names: set[str], owner: str, when: str) -> None:
    for name in sorted(names & set(given)):
        if given[name] != Settings.model_fields[name].default:
            raise InputError(f"`{name}` belongs to {owner}; leave it out {when}.")


def overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Return `lower` overridden by `upper`, whose way of giving the noise clears the others."""
    cleared = NOISE_SETTINGS if any(name in upper for name in NOISE_SETTINGS) else ()
    return {name: value for name, value in lower.items() if name not in cleared} | dict(upper)


def clean(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return one layer's validated settings, with paths that start from `folder` made absolute."""
    known = Settings.model_fields
    given = {name: v for name, v in values.items() if v is not None or name not in known}
    if len(rivals := [name for name in NOISE_SETTINGS if name in given]) > 1:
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

    for name in given.keys() & {"data", "public_data"}:
        several = isinstance(given[name], list | tuple)
        given[name] = list(map(locate_data, given[name] if several else [given[name]]))
    for name, value in given.items():
        if _is_path(name, value, folder):
            given[name] = locate(value)
    return validate(given).model_dump(exclude_unset=True)


def _is_path(name: str, value: Any, folder: Path) -> bool:
    """Say whether a setting holds a path; three of them may hold a name instead."""
    if name == "vocabulary":
        return not isinstance(value, str) or value not in NAMED_VOCABULARIES
    if name == "task":
        return ".py:" in str(value)
    if name == "model":
        return not isinstance(value, str) or (folder / os.path.expanduser(value)).is_dir()
    return name in ("init", "out", "ledger", "basis")
