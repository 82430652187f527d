"""Running a comparison's tuning trials, and saying what they found."""

import math
from collections.abc import Collection
from functools import partial

from fedpriv.errors import InputError
from fedpriv.reports.results import Table, format_value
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

_TUNING_IS_EXTRA = "Tuning is not counted in any run's ε."


class Tuner:
    """Finds the settings that each cell of a comparison runs with."""

    def __init__(self, plan: ComparisonPlan, folder: SweepFolder, runner: Runner) -> None:
        self._plan, self._folder, self._runner = plan, folder, runner
        self._trials = tuning.trial_count(plan)
        self.log = Table(["Run", *tuning.KNOBS, "Score"], [])
        self._varied: set[str] = set()  # the knobs that some trial has moved
        self._scored_on: set[str] = set()  # what the trials were scored on, in words
        self._tuned: dict[tuple[str, bool], Values] = {}

    def tune(self) -> None:
        """Make the trials that are missing."""
        self._tuned = self._search()

    def values_for(self, cell: Cell) -> Values:
        """Return the settings that the trials, or else the preset, chose for a cell."""
        found = self._tuned.get((cell.variant, cell.private))
        values = found or tuning.preset_values(self._plan, cell) or {}
        return values | (tuning.reserve(cell) if self._tuned else {})

    def note(self) -> str:
        """Say how the settings were chosen."""
        trials = self._trials if self._tuned else 0
        return f"{_how_tuned(self._plan, trials, self._varied, self._scored_on)} {_TUNING_IS_EXTRA}"

    def _search(self) -> dict[tuple[str, bool], Values]:
        cells = tuning.tuning_cells(self._plan) if self._trials else []
        try:
            return {
                (cell.variant, cell.private): tuning.search(
                    tuning.starting_point(cell),
                    self._trials,
                    partial(self._trial, cell, len(cells)),
                )
                for cell in cells
            }
        except InputError:
            # Tuning that nobody asked for must not stand in the way, as with too few users to
            # spare any. What is wrong with the runs themselves will show in the first of them.
            if self._plan.trials is None and not self.log.rows:
                return {}
            raise

    def _trial(self, cell: Cell, cells: int, point: Values) -> float:
        number, start = len(self.log.rows) + 1, tuning.starting_point(cell)
        self._varied.update(name for name in point if point[name] != start[name])
        given = cell.given | point | tuning.reserve(cell) | ONLY_FINAL_SCORES
        settings = cell.settings()
        if cell.family.can_validate(settings, self._runner.inputs):
            given["score_on"] = "validation"
        folder = self._folder.run_folder("tuning", number, cell.label)
        heading = f"Trial {number}/{cells * self._trials}"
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
            knobs = (format_value(given.get(knob)) for knob in tuning.KNOBS)
            self.log.rows.append([cell.label, *knobs, "diverged"])
            return -math.inf
        if not run.scores:
            raise InputError("There is nothing to score the trials on; set `trials` to 0.")
        self._scored_on.add(trial_scoring(run))
        name = tuning.criterion(list(run.scores))
        self.log.header[-1] = metric_named(name, run.scores).title
        used = run.settings.flat()
        knobs = (format_value(used[knob]) for knob in tuning.KNOBS)
        self.log.rows.append([cell.label, *knobs, f"{run.scores[name]:.4g}"])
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
    each = "variant" if plan.own_variants else "algorithm"
    preset = {} if trials else tuning.preset_values(plan, next(plan.cells())) or {}
    knobs = [knob for knob in tuning.KNOBS if knob in {*varied, *preset} - plan.shared.keys()]
    if not knobs:
        return f"Nothing was tuned here: each {each} has its given or default settings."
    effort = f"Each {each} has its own {', '.join(knobs)}, from"
    kinds = {cell.private for cell in plan.cells()}
    places = []
    if True in kinds:
        places.append("at the middle budget")
    if False in kinds:
        places.append("without noise")
    levels = " and as many ".join(places)
    if trials:
        scored = ", or ".join(sorted(scored_on)) or "in vain, since all of them diverged"
        return f"{effort} {trials} trials {levels}, scored {scored}."
    return (
        f"{effort} {tuning.TRIALS} trials {levels}, on this corpus's validation users. They "
        "were made beforehand with the default settings; --trials repeats them for others."
    )
