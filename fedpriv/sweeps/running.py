"""Making a comparison's runs, one after another on the same workers."""

import itertools
import math
from functools import partial

from fedpriv.accounting.accountants import Costs
from fedpriv.errors import InputError
from fedpriv.federation.workers.launch import Workers
from fedpriv.reports.page import Report
from fedpriv.reports.results import Table, format_value
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series, score_title
from fedpriv.runs.config.layers import complete, validate
from fedpriv.runs.config.settings import ONLY_FINAL_SCORES
from fedpriv.runs.engine.simulated import Placement, recipe_of, simulated
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import Display, format_scores
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.moves import PATH_SETTINGS
from fedpriv.runs.store.restore import open_ledger
from fedpriv.runs.train import planned_costs, train
from fedpriv.sweeps import tuning
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.notes import sweep_notes
from fedpriv.sweeps.plan import Cell, Plan, Values
from fedpriv.sweeps.preflight import check_plan
from fedpriv.training.trial import DivergenceError


def run_sweep(plan: Plan, folder: SweepFolder, sitting: Values) -> Report:
    """Make the runs that are missing, and write the results."""
    running = validate(sitting)
    workers = Workers(running.workers, running.device, running.ray_address)
    with Display(running.quiet) as display:
        with workers:
            report = _Sweep(plan, folder, sitting, workers, display).report()
        display.heading = ""
        display.stage("Drawing the figures")
        folder.write_results(plan, report)
    return report


class _Sweep:
    def __init__(
        self, plan: Plan, folder: SweepFolder, sitting: Values, workers: Workers, display: Display
    ) -> None:
        self._plan, self._folder, self._sitting = plan, folder, sitting
        self._workers, self._display = workers, display
        self._trials = tuning.trial_count(plan)
        self._log = Table(["Run", *tuning.KNOBS, "Score"], [])
        self._varied: set[str] = set()  # the knobs that some trial has moved

    def report(self) -> Report:
        plan, cells, numbers = self._plan, list(self._plan.cells()), itertools.count(1)
        if not self._folder.has_begun():
            check_plan(plan, self._trials, self._costs)
        tuned, first = self._tune(), plan.shared.get("seed")
        series = []
        for cell in cells:
            values = tuned.get((cell.variant, cell.private)) or tuning.preset_values(plan, cell)
            values = (values or {}) | (tuning.reserve(cell) if tuned else {})
            runs = {}
            for seed in range(first or 0, (first or 0) + plan.seeds):
                number = next(numbers)
                label = f"{cell.label}, {'repeat' if first is None else 'seed'} {seed}"
                given = values | cell.given | ({} if first is None else {"seed": seed})
                heading = f"Run {number}/{len(cells) * plan.seeds}"
                runs[seed] = self._run(
                    self._folder.run_folder("runs", number, label), given, heading, label
                )
            series.append(Series(variant=cell.variant, level=cell.level, runs=runs))
        notes = sweep_notes(plan, series, self._trials if tuned else 0, self._varied)
        return Report(title=plan.title, series=series, notes=notes, tuning=self._log)

    def _costs(self, given: Values) -> Costs:
        where = {name: self._sitting[name] for name in self._sitting.keys() & {"device", "backend"}}
        with open_run(given | where, own_task=False) as run:
            return planned_costs(run, self._display, self._workers)

    def _tune(self) -> dict[tuple[str, bool], Values]:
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
            if self._plan.trials is None and not self._log.rows:
                return {}
            raise

    def _trial(self, cell: Cell, cells: int, point: Values) -> float:
        number, start = len(self._log.rows) + 1, tuning.starting_point(cell)
        self._varied.update(name for name in point if point[name] != start[name])
        given = cell.given | point | tuning.reserve(cell) | ONLY_FINAL_SCORES
        if "task" not in given:
            given["score_on"] = "validation"
        folder = self._folder.run_folder("tuning", number, cell.label)
        heading = f"Trial {number}/{cells * self._trials}"
        # The trial before the first charge is exact, so it must not steer the search. Every
        # point therefore gets the same one, at the starting point.
        recipe = recipe_of(complete(cell.given, own_task="task" in cell.given))
        place = simulated(self._workers, trial_recipe=recipe)
        try:
            run = self._run(folder, given, heading, f"{cell.label}, {format_value(point)}", place)
        except DivergenceError:  # the search has stepped too far
            knobs = (format_value(given.get(knob)) for knob in tuning.KNOBS)
            self._log.rows.append([cell.label, *knobs, "diverged"])
            return -math.inf
        if not run.scores:
            raise InputError("There is nothing to score the trials on; set `trials` to 0.")
        name = tuning.criterion(list(run.scores))
        self._log.header[-1] = score_title(name)
        knobs = (format_value(getattr(run.settings, knob)) for knob in tuning.KNOBS)
        self._log.rows.append([cell.label, *knobs, f"{run.scores[name]:.4g}"])
        return tuning.merit(run.scores)

    def _run(
        self,
        folder: RunFolder,
        given: Values,
        heading: str,
        label: str,
        place: Placement | None = None,
    ) -> StoredRun:
        """Return a finished run, making or continuing it if need be."""
        earlier = folder.summary.exists()
        if not earlier:
            self._display.heading = heading
            where = {"out": str(folder.path), "resume": folder.path.exists()}
            with open_run(given | self._sitting | where, own_task=False) as run:
                train(run, None, run.settings.data, place, self._display, self._workers)
        else:
            self._reopen(folder, given)
        stored = StoredRun.read(folder)
        outcome = "finished earlier" if earlier else format_scores(stored.scores, most=1)
        self._display.announce(f"{heading}  {label}: {stored.guarantee}  {outcome}".rstrip())
        return stored

    def _reopen(self, folder: RunFolder, given: Values) -> None:
        """Check that a finished run's shared ledger still has it, and note any new paths."""
        paths = {name: given[name] for name in PATH_SETTINGS if name in given}
        with open_run(paths | {"out": str(folder.path), "resume": True}, own_task=False) as run:
            open_ledger(run)
            run.store_new_paths()
