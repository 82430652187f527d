"""A run's settings: typed groups inside, and flat names in flags, TOML, keywords and run.json."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self, get_type_hints

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from fedpriv.errors import InputError, shown
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.config.fields import Group, Trait
from fedpriv.runs.config.groups import (
    ArchitectureSettings,
    BenchmarkSettings,
    HoldoutSettings,
    ImageSettings,
    OutageSettings,
    PrivacySettings,
    PublicSettings,
    ReadingSettings,
    RunningSettings,
    StartSettings,
    TeacherSettings,
    TextSettings,
    TrainingSettings,
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the user asked for. `Constants` has what a run derives from this and from its data."""

    reading: ReadingSettings
    text: TextSettings
    holdout: HoldoutSettings
    benchmark: BenchmarkSettings
    images: ImageSettings
    architecture: ArchitectureSettings
    start: StartSettings
    training: TrainingSettings
    public: PublicSettings
    teacher: TeacherSettings
    outages: OutageSettings
    privacy: PrivacySettings
    running: RunningSettings

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> Self:
        """Return settings with these values and otherwise the defaults, or say which is wrong."""
        _require_known(values)
        groups: dict[str, Any] = {}
        for attribute, group in _GROUPS.items():
            try:
                groups[attribute] = group(**{n: values[n] for n in values.keys() & group.names()})
            except ValidationError as error:
                raise _explained(error, values) from None
        settings = cls(**groups)
        mechanism_named(settings.privacy.mechanism)
        if settings.running.ray_address is not None and settings.running.workers == 0:
            raise InputError(
                "`workers` 0 trains in this process; leave it out to use `ray_address`."
            )
        return settings

    def flat(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """Return the values of these settings, by default of all."""
        values: dict[str, Any] = {}
        for attribute in _GROUPS:
            values |= getattr(self, attribute).model_dump()
        return {name: value for name, value in values.items() if names is None or name in names}

    def changed(self, **values: Any) -> Self:
        """Return the settings with some other values."""
        return self.from_flat(self.flat() | values)


_GROUPS: dict[str, type[Group]] = get_type_hints(Settings)
GROUP_OF = {name: group for group in _GROUPS.values() for name in group.model_fields}
FIELDS: dict[str, FieldInfo] = {name: group.model_fields[name] for name, group in GROUP_OF.items()}


def names_with(trait: Trait) -> frozenset[str]:
    """Return the names of the settings that have a trait."""
    return frozenset(name for name, group in GROUP_OF.items() if trait in group.traits(name))


def names_under(*headings: str) -> frozenset[str]:
    """Return the names of the settings under some headings of the help."""
    return frozenset(name for name, group in GROUP_OF.items() if group.heading in headings)


TRANSIENT = names_with(Trait.TRANSIENT)
STORED = frozenset(FIELDS) - TRANSIENT
NOISE_SETTINGS = names_with(Trait.NOISE)
PATH_SETTINGS = names_with(Trait.PATH)
HOOK_SETTINGS = names_with(Trait.HOOK)
PRETRAINING_ONLY = names_with(Trait.PRETRAINING_ONLY)
DATA_SETTINGS = frozenset({"data", "test_data", "public_data"})  # each a list of sources
IN_MEMORY = "<datasets.Dataset>"  # stands in the settings for data that have no path
ONLY_FINAL_SCORES = {"eval_every": 10**8}  # no run is longer, and the last round is always scored


def _require_known(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name not in FIELDS:
            (nearest,) = difflib.get_close_matches(name, FIELDS, n=1, cutoff=0)
            raise InputError(f"There is no setting {name!r}; did you mean {nearest!r}?")
        if isinstance(value, bool) and FIELDS[name].annotation is not bool:
            raise InputError(f"`{name}` is {value}, but it is not a switch; give it a value.")


def _explained(error: ValidationError, values: Mapping[str, Any]) -> InputError:
    first = error.errors()[0]
    name = first["loc"][0]
    if name == "schedule":
        return InputError(
            f"`schedule` is {values['schedule']!r}; give a round after the first and what "
            "changes from it on, such as 80:clip_norm=0.1,noise_multiplier=2."
        )
    remedy = first["msg"].replace("Input should", "it should").removeprefix("Value error, ")
    if name in DATA_SETTINGS:
        remedy = (
            "give a path. `data` also takes a datasets.Dataset, as "
            "datasets.Dataset.from_pandas(frame) makes of a DataFrame"
        )
    return InputError(f"`{name}` is {shown(first['input'])}; {remedy}.")
