"""Running a comparison's tuning trials, and saying what they found."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

from fedpriv.errors import InputError, warn
from fedpriv.labelled_lines import Table
from fedpriv.reports.results import format_value
from fedpriv.reports.runs import StoredRun
from fedpriv.runs.config.algorithm import recipe_of
from fedpriv.runs.config.settings import ONLY_FINAL_SCORES
from fedpriv.runs.engine.private_rounds import DivergenceError
from fedpriv.runs.engine.simulated import Simulation
from fedpriv.runs.tasks.registry import metric_named
from fedpriv.sweeps import tuning
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.plan import Cell, ComparisonPlan, Values
from fedpriv.sweeps.runner import Runner
from fedpriv.sweeps.search.design import designed_search
from fedpriv.sweeps.search.outcome import Found, Search
from fedpriv.sweeps.search.stepwise import stepwise_search

_TUNING_IS_EXTRA = "Tuning is not counted in any run's ε."
_SEARCHES: dict[int, Search] = {2: stepwise_search, 3: designed_search}  # by `began_in_version`


@dataclass(frozen=True)
class _Trial:
    cell: Cell
    point: Values  # of the open knobs
    knobs: Values  # all of them, as the run had them
    run: StoredRun | None  # None if it diverged


class Tuner:
    """Finds the settings that each cell of a comparison runs with."""

    def __init__(self, plan: ComparisonPlan, folder: SweepFolder, runner: Runner) -> None:
        self._plan, self._folder, self._runner = plan, folder, runner
        self._trials_each = tuning.trial_count(plan)
        self._trials: list[_Trial] = []
        self._found: dict[tuple[str, bool], Found] = {}

    def tune(self) -> None:
        """Make the trials that are missing."""
        cells = tuning.tuning_cells(self._plan) if self._trials_each else []
        search = _SEARCHES[self._plan.began_in_version]
        try:
            for cell in cells:
                measure = partial(self._trial, cell, len(cells))
                start = tuning.starting_point(cell)
                found = search(cell.settings(), start, self._trials_each, measure)
                self._found[cell.variant, cell.private] = found
        except InputError:
            # Tuning that nobody asked for must not stand in the way, as with too few users to
            # spare any. What is wrong with the runs themselves will show in the first of them.
            if self._plan.trials is not None or self._trials:
                raise
            self._found.clear()
        for edge in self._edges():
            warn(edge)

    def values_for(self, cell: Cell) -> Values:
        """Return the settings that the trials, or else the preset, chose for a cell."""
        found = self._found.get((cell.variant, cell.private))
        values = found.values if found else self._plan.preset_values(cell) or {}
        return values | (tuning.reserve(cell) if self._found else {})

    def notes(self) -> list[str]:
        """Say how the settings were chosen, and where better ones may lie."""
        varied = {
            knob
            for trial in self._trials
            for knob, value in tuning.starting_point(trial.cell).items()
            if trial.point[knob] != value
        }
        scored_on = {trial_scoring(trial.run) for trial in self._trials if trial.run}
        how = _how_tuned(self._plan, self._trials_each if self._found else 0, varied, scored_on)
        return [f"{how} {_TUNING_IS_EXTRA}", *self._edges()]

    def log(self) -> Table:
        """Return a row for each trial, in which those with the chosen settings are marked."""
        title, rows = "Score", []
        for trial in self._trials:
            score = "diverged"
            if trial.run is not None:
                name = tuning.criterion(list(trial.run.scores))
                title = metric_named(name, trial.run.scores).title
                score = f"{trial.run.scores[name]:.4g}"
            is_chosen = trial.point == self._found[trial.cell.variant, trial.cell.private].values
            knobs = (format_value(trial.knobs.get(knob)) for knob in tuning.KNOBS)
            rows.append([trial.cell.label, *knobs, score, "winner" if is_chosen else ""])
        return Table(["Run", *tuning.KNOBS, title, "Chosen"], rows)

    def _edges(self) -> Iterator[str]:
        for (variant, private), found in self._found.items():
            for knob, sides in found.edges.items():
                yield (
                    f"For {variant} {'with' if private else 'without'} noise, the best {knob}, "
                    f"{found.values[knob]:g}, lies at the edge of the search: no "
                    f"{' or '.join(sides)} one was tried. More trials may find a better one."
                )

    def _trial(self, cell: Cell, cells: int, point: Values) -> float:
        number = len(self._trials) + 1
        given = cell.given | point | tuning.reserve(cell) | ONLY_FINAL_SCORES
        if "seed" in given:  # or a repeat would give the same score, and measure nothing
            given["seed"] += sum((one.cell, one.point) == (cell, point) for one in self._trials)
        settings = cell.settings()
        if cell.family.can_validate(settings, self._runner.inputs):
            given["score_on"] = "validation"
        folder = self._folder.run_folder("tuning", number, cell.label)
        heading = f"Trial {number}/{cells * self._trials_each}"
        # The trial before the first charge is exact, so it must not steer the search. Every
        # point therefore gets the same one, at the starting point.
        runtime = Simulation(
            self._runner.workers, trial_recipe=recipe_of(settings.training, settings.privacy)
        )
        try:
            run = self._runner.run(
                folder, given, heading, f"{cell.label}, {format_value(point)}", runtime
            )
        except DivergenceError:  # the search has stepped too far
            self._trials.append(_Trial(cell, point, given, None))
            return -math.inf
        if not run.scores:
            raise InputError("There is nothing to score the trials on; set `trials` to 0.")
        self._trials.append(_Trial(cell, point, run.settings.flat(tuning.KNOBS), run))
        return tuning.merit(run.scores)


def trial_scoring(trial: StoredRun) -> str:
    """Say what a tuning run was scored on."""
    if trial.settings.holdout.score_on != "validation":
        return (
            "by the task's `evaluate`, the same that is reported, so the results are optimistic; "
            "a `validate` avoids that"
        )
    if trial.manifest.uses("validation"):
        return "on validation users, who neither train nor are reported on"
    return "by the task's `validate` alone; whoever that scores on is not protected"


def _how_tuned(
    plan: ComparisonPlan, trials: int, varied: Collection[str], scored_on: Collection[str]
) -> str:
    preset = {} if trials else plan.preset_values(next(plan.cells())) or {}
    knobs = [knob for knob in tuning.KNOBS if knob in {*varied, *preset} - plan.shared.keys()]
    if not knobs:
        return "Nothing was tuned here: each variant has its given or default settings."
    untuned = [cell for cell in plan.cells() if not trials and plan.preset_values(cell) is None]
    effort = f"Each {'default ' if untuned else ''}variant has its own {', '.join(knobs)}, from"
    kinds = {cell.private for cell in plan.cells()}
    places = []
    if True in kinds:
        places.append("at the middle budget")
    if False in kinds:
        places.append("without noise")
    if trials:
        levels = " and as many ".join(places)
        scored = ", or ".join(sorted(scored_on)) or "in vain, since all of them diverged"
        return f"{effort} {trials} trials {levels}, scored {scored}."
    return (
        f"{effort} equally many trials {' and '.join(places)}, on this corpus's validation "
        "users. They were made beforehand with the default settings; --trials repeats them for "
        "others."
    )
