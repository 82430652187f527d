"""Which runs a comparison makes."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError, require_count, require_number
from fedpriv.reports.results import format_value
from fedpriv.runs.config.layers import clean, overlay
from fedpriv.runs.config.settings import NOISE_SETTINGS, TRANSIENT, Settings
from fedpriv.runs.config.toml_files import flatten, read_toml
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.family import TaskFamily
from fedpriv.runs.tasks.registry import family_for

Values = dict[str, Any]
_Axis = list[tuple[str, Values]]  # named alternatives, each with its validated settings

NO_NOISE: Values = {"noise_multiplier": 0.0}
_OPTIONS = ("title", "epsilons", "seeds", "trials", "baseline", "word_pairs")
_DEFAULT_EPSILONS, _DEFAULT_SEEDS = (2.0, 4.0, 8.0), 2
_ALGORITHMS = {"fedavg": "FedAvg", "fedsgd": "FedSGD"}


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A variant at one level of privacy. It is run once for each seed."""

    variant: str
    level: str
    given: Values  # the settings, but for the seed and what is tuned
    has_task_object: bool = False  # as in its plan

    @property
    def label(self) -> str:
        """The variant with its level."""
        return ", ".join(filter(None, (self.variant, self.level)))

    @property
    def family(self) -> TaskFamily:
        """The kind of task that it trains."""
        return family_for(self.given, own_task=self.has_task_object)

    def settings(self) -> Settings:
        """Return its settings with the family's defaults, refusing any that conflict."""
        return complete(self.given, own_task=self.has_task_object)

    @property
    def private(self) -> bool:
        """Whether its runs add noise."""
        return all(self.given.get(name) != 0 for name in NOISE_SETTINGS)


@dataclass(frozen=True, kw_only=True)
class ComparisonPlan:
    """The part of a comparison that cannot change once it has begun."""

    title: str
    shared: Values
    variants: dict[str, Values]
    levels: list[Values]  # of noise, for the variants that set none themselves
    seeds: int
    trials: int | None  # None leaves it to `tuning.trial_count`
    own_variants: bool  # as against FedAvg and FedSGD
    has_task_object: bool = False  # a Python caller gave one, which no setting can name
    word_pairs: bool | None = False  # the table; None leaves it to `has_word_pairs`

    def cells(self) -> Iterator[Cell]:
        """Yield each variant at each of its levels."""
        for name, changes in self.variants.items():
            given = self._shared_preset(changes) | overlay(self.shared, changes)
            if changes.keys() & NOISE_SETTINGS:
                yield Cell(
                    variant=name, level="", given=given, has_task_object=self.has_task_object
                )
                continue
            for level in self.levels:
                label = _level_name(level) if len(self.levels) > 1 else ""
                own = _noiseless(given) if label and level == NO_NOISE else given
                yield Cell(
                    variant=name,
                    level=label,
                    given=overlay(own, level),
                    has_task_object=self.has_task_object,
                )

    def _shared_preset(self, changes: Values) -> Values:
        """Return the preset that keeps a variant's mechanism from changing its model too."""
        family = family_for(overlay(self.shared, changes), own_task=self.has_task_object)
        if "mechanism" not in changes or not family.presets:
            return {}
        return {"preset": family.default_preset(self.shared)}


def read_plan(
    config: str | os.PathLike[str] | None,
    flags: Mapping[str, Any],
    own_variants: Mapping[str, Mapping[str, Any]] | None = None,
) -> tuple[ComparisonPlan, Values]:
    """Return the plan of a configuration and flags, and the settings that are not stored.

    `own_variants`, from a Python caller, replace the file's and override the flags.
    """
    path = Path(config or "")
    document = {} if config is None else read_toml(path)
    sweep, variants, group = (
        _table(document, key, path) for key in ("sweep", "variants", "compare")
    )
    in_file = flatten(document | {"options": group}, path)
    base = path.parent / str(in_file.get("base", ""))
    in_base = flatten(read_toml(base), base) if in_file.pop("base", "") else {}
    in_flags = {name: value for name, value in flags.items() if value is not None}
    options: Values = {}
    shared: Values = {}
    for layer, folder in ((in_base, base.parent), (in_file, path.parent), (in_flags, Path.cwd())):
        if rivals := sorted(layer.keys() & NOISE_SETTINGS):
            if "epsilons" in layer:
                raise InputError(f"Give `epsilons` or `{rivals[0]}`, not both.")
            options.pop("epsilons", None)
        options |= {name: layer.pop(name) for name in _OPTIONS if name in layer}
        shared = overlay(shared, clean(layer, folder))
    axes = [
        _file_variants(variants, path) if own_variants is None else _given_variants(own_variants)
    ]
    axes += [_swept(spelling, values, path) for spelling, values in sweep.items()]
    source = path if own_variants is None else "`variants`"
    named = _combinations([axis for axis in axes if axis], source)
    fixed = TRANSIENT | {"seed"} | (in_flags.keys() if own_variants is None else set())
    for name in sorted({name for changes in named.values() for name in changes}):
        if name in fixed:
            raise InputError(f"{source} varies `{name}`, which must be the same for all runs here.")
    if named and all(changes.keys() & NOISE_SETTINGS for changes in named.values()):
        for name in ("epsilons", "baseline", *sorted(NOISE_SETTINGS)):
            if flags.get(name):
                raise InputError(
                    f"Every variant in {source} sets its own noise; leave out `{name}`."
                )
    algorithms = [shared["algorithm"]] if "algorithm" in shared else list(_ALGORITHMS)
    names = (_ALGORITHMS[algorithm] for algorithm in algorithms)
    seeds, trials = options.get("seeds", _DEFAULT_SEEDS), options.get("trials")
    require_count("seeds", seeds)
    require_count("trials", trials or 0, least=0)
    title = path.stem if named and config else " against ".join(named or names)
    plan = ComparisonPlan(
        title=str(options.get("title") or title),
        shared={k: v for k, v in shared.items() if k not in TRANSIENT | NOISE_SETTINGS},
        variants=named or {_ALGORITHMS[name]: {"algorithm": name} for name in algorithms},
        levels=_levels(options, {name: shared[name] for name in NOISE_SETTINGS & shared.keys()}),
        seeds=seeds,
        trials=trials,
        own_variants=bool(named),
        word_pairs=_switch(options, "word_pairs", default=None),
    )
    return plan, {name: value for name, value in shared.items() if name in TRANSIENT}


def _noiseless(given: Values) -> Values:
    """Return a baseline's settings, whose schedule must not bring the noise back."""
    if "schedule" not in given:
        return given
    clipping = (phase for phase in given["schedule"] if "clip_norm" in phase)
    return given | {"schedule": [{k: p[k] for k in ("round", "clip_norm")} for p in clipping]}


def _table(document: Values, key: str, path: Path) -> Values:
    table = document.pop(key, {})
    if not isinstance(table, dict):
        raise InputError(f"In {path}, {key} must be a table: write [{key}] above its lines.")
    return table


def _file_variants(variants: Values, path: Path) -> _Axis:
    if not all(isinstance(changes, dict) for changes in variants.values()):
        raise InputError(f"In {path}, write each variant as a table: [variants.NAME].")
    return [(name, clean(flatten(own, path), path.parent)) for name, own in variants.items()]


def _given_variants(variants: Any) -> _Axis:
    entries = list(variants.items()) if isinstance(variants, Mapping) else []
    if not entries or not all(isinstance(n, str) and isinstance(v, Mapping) for n, v in entries):
        raise InputError(
            "`variants` must give each variant's settings under its name, such as "
            "{'plain': {}, 'adam': {'server_optimizer': 'adam'}}."
        )
    return [(name, clean(changes, Path.cwd())) for name, changes in entries]


def _swept(spelling: str, values: Any, path: Path) -> _Axis:
    name = spelling.replace("-", "_")
    if not isinstance(values, list) or not values:
        raise InputError(f"In {path}, sweep {name} over a list, such as {name} = [1, 2].")
    return [(_value_name(name, value), clean({name: value}, path.parent)) for value in values]


def _combinations(axes: list[_Axis], source: Path | str) -> dict[str, Values]:
    """Return the named variants, each with every combination of the swept values."""
    combined: dict[str, Values] = {}
    for choice in itertools.product(*axes) if axes else ():
        name = ", ".join(name for name, _ in choice)
        if name in combined:
            raise InputError(f"{source} sweeps over {name} twice; keep one.")
        combined[name] = {}
        for _, changes in choice:
            combined[name] = overlay(combined[name], changes)
    return combined


def _value_name(name: str, value: Any) -> str:
    text = format_value(value)
    return _ALGORITHMS.get(text, text) if name == "algorithm" else f"{name} {text or 'none'}"


def _levels(options: Values, noise: Values) -> list[Values]:
    levels = [noise]
    if "epsilons" in options or not noise:
        levels = [{"epsilon": e} for e in _epsilons(options.get("epsilons", _DEFAULT_EPSILONS))]
    baseline = _switch(options, "baseline", default=True)
    return [*levels, NO_NOISE] if baseline and all(levels[0].values()) else levels


def _switch(options: Values, name: str, *, default: bool | None) -> bool | None:
    if name not in options:
        return default
    if not isinstance(value := options[name], bool):
        raise InputError(f"`{name}` is {value!r}; give true or false.")
    return value


def _epsilons(given: Any) -> list[float]:
    try:
        parts = given.replace(",", " ").split() if isinstance(given, str) else given
        epsilons = sorted(set(map(float, parts if isinstance(parts, Iterable) else [parts])))
    except (TypeError, ValueError):
        epsilons = []
    if not epsilons:
        raise InputError(f"`epsilons` is {given!r}; give budgets such as 2,4,8.")
    for epsilon in epsilons:
        require_number("epsilons", epsilon, most=1e6)
    return epsilons


def _level_name(level: Values) -> str:
    ((name, value),) = level.items()
    symbols = {"epsilon": "ε", "noise_multiplier": "z", "noise_std": "noise"}
    return f"{symbols[name]} = {value:g}" if value else "no noise"
