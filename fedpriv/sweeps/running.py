"""Making a comparison's runs, one after another on the same workers."""

import itertools
import math
from collections import Counter
from contextlib import AbstractContextManager
from functools import partial

from fedpriv.errors import InputError
from fedpriv.federation.workers.launch import Workers
from fedpriv.reports.page import Report
from fedpriv.reports.results import Table, format_value
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.runs.config.algorithm import recipe_of
from fedpriv.runs.config.settings import ONLY_FINAL_SCORES, PATH_SETTINGS, Settings
from fedpriv.runs.engine.private_rounds import DivergenceError
from fedpriv.runs.engine.runtime import Runtime
from fedpriv.runs.engine.simulated import Simulation, workers_for
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import Display, format_scores
from fedpriv.runs.simulation import inputs_for
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.registry import metric_named
from fedpriv.runs.train import planned_costs, train
from fedpriv.sweeps import tuning
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.notes import sweep_notes, trial_scoring
from fedpriv.sweeps.plan import Cell, ComparisonPlan, Values
from fedpriv.sweeps.preflight import DryRun, check_plan
from fedpriv.sweeps.word_pair_plan import table_budget
from fedpriv.sweeps.word_pair_tables import WordPairTables


def run_sweep(
    plan: ComparisonPlan,
    folder: SweepFolder,
    transient: Values,
    inputs: Inputs | None = None,
    *,
    write_results: bool = True,
) -> Report:
    """Make the runs that are missing, and write the table, the figures and the page."""
    running = Settings.from_flat(transient).running
    workers = workers_for(running)
    with Display(running.quiet) as display:
        with workers:
            report = _Sweep(plan, folder, transient, inputs or Inputs(), workers, display).report()
        if write_results:
            display.heading = ""
            display.stage("Drawing the figures")
            folder.write_results(plan, report)
    return report


class _Sweep:
    def __init__(
        self,
        plan: ComparisonPlan,
        folder: SweepFolder,
        transient: Values,
        inputs: Inputs,
        workers: Workers,
        display: Display,
    ) -> None:
        self._plan, self._folder, self._transient = plan, folder, transient
        self._inputs, self._workers, self._display = inputs, workers, display
        self._trials = tuning.trial_count(plan)
        self._log = Table(["Run", *tuning.KNOBS, "Score"], [])
        self._varied: set[str] = set()  # the knobs that some trial has moved
        self._scored_on: set[str] = set()  # what the trials were scored on, in words

    def report(self) -> Report:
        plan, cells, numbers = self._plan, list(self._plan.cells()), itertools.count(1)
        if not self._folder.has_begun():
            check_plan(plan, self._trials, self._dry_run)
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
        tables = WordPairTables(series, self._folder, self._inputs, self._display)
        word_pairs = tables.release() if plan.word_pairs else []  # before any total is stated
        notes = sweep_notes(
            plan, series, self._trials if tuned else 0, self._varied, self._scored_on
        )
        notes += tables.notes(word_pairs)
        return Report(
            title=plan.title, series=series, word_pairs=word_pairs, notes=notes, tuning=self._log
        )

    def _dry_run(self, given: Values) -> DryRun:
        where = {
            name: self._transient[name] for name in self._transient.keys() & {"device", "backend"}
        }
        with self._open(given | where) as run:
            inputs = self._inputs_of(run)
            costs, constants = planned_costs(run, inputs, self._display, self._workers)
            if not self._plan.word_pairs:
                return DryRun(costs, None)
            spent = run.ledger.costs() + Counter(costs)
            return DryRun(costs, table_budget(run.settings, constants, spent))

    def _open(self, given: Values) -> AbstractContextManager[RunStore]:
        return open_run(given, own_task=self._plan.has_task_object)

    def _inputs_of(self, run: RunStore) -> Inputs:
        return inputs_for(run.settings, self._inputs)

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
        settings = cell.settings()
        if cell.family.can_validate(settings, self._inputs):
            given["score_on"] = "validation"
        folder = self._folder.run_folder("tuning", number, cell.label)
        heading = f"Trial {number}/{cells * self._trials}"
        # The trial before the first charge is exact, so it must not steer the search. Every
        # point therefore gets the same one, at the starting point.
        runtime = Simulation(
            self._workers, trial_recipe=recipe_of(settings.training, settings.privacy)
        )
        try:
            run = self._run(folder, given, heading, f"{cell.label}, {format_value(point)}", runtime)
        except DivergenceError:  # the search has stepped too far
            knobs = (format_value(given.get(knob)) for knob in tuning.KNOBS)
            self._log.rows.append([cell.label, *knobs, "diverged"])
            return -math.inf
        if not run.scores:
            raise InputError("There is nothing to score the trials on; set `trials` to 0.")
        self._scored_on.add(trial_scoring(run))
        name = tuning.criterion(list(run.scores))
        self._log.header[-1] = metric_named(name, run.scores).title
        used = run.settings.flat()
        knobs = (format_value(used[knob]) for knob in tuning.KNOBS)
        self._log.rows.append([cell.label, *knobs, f"{run.scores[name]:.4g}"])
        return tuning.merit(run.scores)

    def _run(
        self,
        folder: RunFolder,
        given: Values,
        heading: str,
        label: str,
        runtime: Runtime | None = None,
    ) -> StoredRun:
        """Return a finished run, making or continuing it if need be."""
        earlier = folder.summary.exists()
        if not earlier:
            self._display.heading = heading
            where = {"out": str(folder.path), "resume": folder.path.exists()}
            with self._open(given | self._transient | where) as run:
                train(run, self._inputs_of(run), runtime, self._display, self._workers)
        else:
            self._reopen(folder, given)
        stored = StoredRun.read(folder)
        outcome = "finished earlier" if earlier else format_scores(stored.scores, most=1)
        self._display.announce(f"{heading}  {label}: {stored.guarantee}  {outcome}".rstrip())
        return stored

    def _reopen(self, folder: RunFolder, given: Values) -> None:
        """Check that a finished run's shared ledger still has it, and note any new paths."""
        paths = {name: given[name] for name in PATH_SETTINGS if name in given}
        with self._open(paths | {"out": str(folder.path), "resume": True}) as run:
            len(run.ledger)  # opening it makes the check
            run.keep_new_paths()
