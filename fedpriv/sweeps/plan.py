"""Which runs a comparison makes."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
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
from fedpriv.sweeps.default_variants import CHOOSING_SETTINGS, DEFAULT_VARIANTS, default_variants

Values = dict[str, Any]
_Axis = list[tuple[str, Values]]  # named alternatives, each with its validated settings

NO_NOISE: Values = {"noise_multiplier": 0.0}
_OPTIONS = ("title", "epsilons", "seeds", "trials", "baseline", "word_pairs", "all_variants")
_DEFAULT_EPSILONS = (2.0, 4.0, 8.0)
_DEFAULT_SEEDS, _DEFAULT_SEEDS_WITH_LEDGER = 3, 2
_ALGORITHMS = {"fedavg": "FedAvg", "fedsgd": "FedSGD"}


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A variant at one level of privacy. It is run once for each seed."""

    variant: str
    level: str
    given: Values  # the settings, but for the seed and what is tuned
    noise: Values = field(default_factory=dict)  # the plan's level, unless the variant has its own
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
class PlannedRun:
    """One run of a cell."""

    cell: Cell
    seed: int  # which only numbers it, unless the comparison is seeded
    number: int  # of its folder, for good

    @property
    def seeding(self) -> Values:
        """The setting that seeds it, if the comparison is seeded."""
        return {"seed": self.seed} if "seed" in self.cell.given else {}

    @property
    def label(self) -> str:
        """The cell's label with the seed."""
        return f"{self.cell.label}, {'seed' if self.seeding else 'repeat'} {self.seed}"


@dataclass(frozen=True)
class Extent:
    """The variants, levels and seeds that a comparison had at some time."""

    variants: list[str]
    levels: list[Values]
    seeds: int

    def includes(self, cell: Cell) -> bool:
        """Say whether the comparison had that cell then."""
        return cell.variant in self.variants and (not cell.noise or cell.noise in self.levels)


@dataclass(frozen=True)
class Pretuned:
    """A variant's learning rates and clip norm, as they were tuned beforehand for its preset."""

    private: Values
    noiseless: Values


@dataclass(frozen=True, kw_only=True)
class ComparisonPlan:
    """What a comparison runs. Once it has begun it can grow, but not change otherwise."""

    title: str
    shared: Values
    variants: dict[str, Values]
    levels: list[Values]  # of noise, for the variants that set none themselves
    seeds: int
    trials: int | None  # None leaves it to `tuning.trial_count`
    own_variants: bool  # whether it began with those, as against FedAvg and FedSGD
    has_task_object: bool = False  # a Python caller gave one, which no setting can name
    word_pairs: bool | None = False  # the table; None leaves it to `has_word_pairs`
    earlier: list[Extent] = field(default_factory=list)  # before each extension, oldest first
    began_in_version: int = 3  # of comparison.json, with 2 for any earlier one
    # What the defaults were when it began, so that a later release continues it alike:
    defaults: Values = field(default_factory=dict)  # the family's, which lie under `shared`
    pretuned: dict[str, Pretuned] | None = None  # by variant; None until it has begun
    default_trials: int | None = None  # None until it has begun

    @property
    def extent(self) -> Extent:
        """Its variants, levels and seeds."""
        return Extent(list(self.variants), self.levels, self.seeds)

    def cells(self) -> Iterator[Cell]:
        """Yield each variant at each of its levels."""
        for name, changes in self.variants.items():
            given = self._shared_preset(changes) | overlay(self.shared, changes)
            if self._shares_preset(given):
                given = self.defaults | given
            cell = Cell(variant=name, level="", given=given, has_task_object=self.has_task_object)
            if changes.keys() & NOISE_SETTINGS:
                yield cell
                continue
            for level in self.levels:
                label = _level_name(level) if len(self.levels) > 1 else ""
                own = _noiseless(given) if label and level == NO_NOISE else given
                yield replace(cell, level=label, given=overlay(own, level), noise=level)

    def runs(self) -> Iterator[PlannedRun]:
        """Yield the runs in the order in which they were added, so that their numbers last."""
        cells, numbers = list(self.cells()), itertools.count(1)
        first, planned = self.shared.get("seed", 0), [0] * len(cells)
        for extent in (*self.earlier, self.extent):
            for place, cell in enumerate(cells):
                if extent.includes(cell):
                    for repeat in range(planned[place], extent.seeds):
                        yield PlannedRun(cell=cell, seed=first + repeat, number=next(numbers))
                    planned[place] = extent.seeds

    def runs_by_cell(self) -> list[tuple[Cell, list[PlannedRun]]]:
        """Return each cell with its runs, in the order in which the cells were added."""
        grouped: dict[str, list[PlannedRun]] = {}
        for run in self.runs():
            grouped.setdefault(run.cell.label, []).append(run)
        return [(runs[0].cell, runs) for runs in grouped.values()]

    def tuning_cells(self) -> list[Cell]:
        """Return each variant at the middle budget and without noise, in the order of addition.

        The middle is that of the budgets that the comparison began with.
        """
        extents = (*self.earlier, self.extent)
        budgets = ([level for level in one.levels if any(level.values())] for one in extents)
        middle = next((levels[len(levels) // 2] for levels in budgets if levels), None)
        cells = [cell for cell in self.cells() if not cell.private or cell.noise in ({}, middle)]
        return sorted(cells, key=lambda cell: [not one.includes(cell) for one in extents])

    def preset_values(self, cell: Cell) -> Values | None:
        """Return the values that were tuned beforehand for the cell, if there are any."""
        pretuned = self._todays_pretuned() if self.pretuned is None else self.pretuned
        if (values := pretuned.get(cell.variant)) is None:
            return None
        return values.private if cell.private else values.noiseless

    def _todays_pretuned(self) -> dict[str, Pretuned]:
        """Return the family's values for every default variant, since any may be added later."""
        if self.own_variants:
            return {}
        family, found = family_for(self.shared, own_task=self.has_task_object), {}
        for name, changes in DEFAULT_VARIANTS.items():
            given = self.defaults | self.shared | changes
            private, noiseless = (family.tuned_values(given, private=p) for p in (True, False))
            if private and noiseless:
                found[name] = Pretuned(private, noiseless)
        return found

    def _shares_preset(self, given: Values) -> bool:
        """Say whether a variant trains the model that the `defaults` were meant for."""
        family = family_for(given, own_task=self.has_task_object)
        if family is not family_for(self.shared, own_task=self.has_task_object):
            return False
        if "preset" not in given or "preset" in self.shared:
            return given.get("preset") == self.shared.get("preset")
        return bool(family.presets) and given["preset"] == family.default_preset(self.shared)

    def _shared_preset(self, changes: Values) -> Values:
        """Return the preset that keeps a variant's mechanism from changing its model too."""
        family = family_for(overlay(self.shared, changes), own_task=self.has_task_object)
        if "mechanism" not in changes or not family.presets:
            return {}
        return {"preset": family.default_preset(self.shared)}


@dataclass(frozen=True, kw_only=True)
class Request(ComparisonPlan):
    """The plan that a command describes, and which of its parts are not just the defaults."""

    stated: frozenset[str]  # the options, and "variants"
    named_levels: list[Values]
    declines_baseline: bool
    left_out: tuple[str, ...]  # the options that would add what a shared ledger was spared

    def begun(self) -> ComparisonPlan:
        """Return it as the plan of a new comparison, which keeps today's tuned values."""
        parts = {part.name: getattr(self, part.name) for part in fields(ComparisonPlan)}
        return replace(ComparisonPlan(**parts), pretuned=self._todays_pretuned())


def read_plan(
    config: str | os.PathLike[str] | None,
    flags: Mapping[str, Any],
    own_variants: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    has_task_object: bool = False,
) -> tuple[Request, Values]:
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
    request = _request(options, shared, named, has_task_object)
    if named and config and not options.get("title"):
        request = replace(request, title=path.stem)
    return request, {name: value for name, value in shared.items() if name in TRANSIENT}


def title_of(variants: Mapping[str, Values]) -> str:
    """Return the title of a comparison that was given none."""
    if variants.keys() <= DEFAULT_VARIANTS.keys():
        return " against ".join(dict.fromkeys(name.partition(" (")[0] for name in variants))
    return " against ".join(variants)


def _request(
    options: Values, settings: Values, named: dict[str, Values], has_task_object: bool
) -> Request:
    """Return what some options and settings ask for, with the `named` variants or the default."""
    shared = {k: v for k, v in settings.items() if k not in TRANSIENT | NOISE_SETTINGS}
    has_ledger = any("ledger" in layer for layer in (shared, *named.values()))
    seeds = options.get("seeds", _DEFAULT_SEEDS_WITH_LEDGER if has_ledger else _DEFAULT_SEEDS)
    require_count("seeds", seeds)
    require_count("trials", options.get("trials") or 0, least=0)
    left_out = ["seeds"] if has_ledger and "seeds" not in options else []
    all_variants = _switch(options, "all_variants", default=None)
    variants, defaults, stated = named, {}, set(options)
    if named and all_variants:
        raise InputError("`all_variants` means the default ones; leave it out with your own.")
    if named or all_variants or shared.keys() & CHOOSING_SETTINGS:
        stated.add("variants")
    if not named:
        family = family_for(shared, own_task=has_task_object)
        defaults = family.comparison_defaults(shared)
        variants = default_variants(defaults | shared, family, all_variants=all_variants)
        unspared = {name: v for name, v in (defaults | shared).items() if name != "ledger"}
        if variants != default_variants(unspared, family, all_variants=all_variants):
            left_out.append("all_variants")
        shared = {name: value for name, value in shared.items() if name not in CHOOSING_SETTINGS}
    noise = {name: settings[name] for name in NOISE_SETTINGS & settings.keys()}
    levels = _levels(options, noise)
    named_levels = _levels(options | {"baseline": False}, noise)
    if not noise and "epsilons" not in options:
        named_levels = []
    if options.get("baseline") and NO_NOISE not in named_levels:
        named_levels.append(NO_NOISE)
    return Request(
        title=str(options.get("title") or title_of(variants)),
        shared=shared,
        variants=variants,
        levels=levels,
        seeds=seeds,
        trials=options.get("trials"),
        own_variants=bool(named),
        has_task_object=has_task_object,
        word_pairs=_switch(options, "word_pairs", default=None),
        defaults=defaults,
        stated=frozenset(stated),
        named_levels=named_levels,
        declines_baseline=options.get("baseline") is False,
        left_out=tuple(left_out),
    )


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
