"""Making a comparison's runs, one after another on the same workers."""

import itertools
from collections import Counter

from fedpriv.reports.page import Report
from fedpriv.reports.series import Series
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.simulated import workers_for
from fedpriv.runs.output.progress import Display
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.train import planned_costs
from fedpriv.sweeps import tuning
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.notes import sweep_notes
from fedpriv.sweeps.plan import ComparisonPlan, Values
from fedpriv.sweeps.preflight import DryRun, check_plan
from fedpriv.sweeps.runner import Runner
from fedpriv.sweeps.trials import Tuner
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
            runner = Runner(
                transient=transient,
                inputs=inputs or Inputs(),
                has_task_object=plan.has_task_object,
                workers=workers,
                display=display,
            )
            report = _Sweep(plan, folder, runner).report()
        if write_results:
            display.heading = ""
            display.stage("Drawing the figures")
            folder.write_results(plan, report)
    return report


class _Sweep:
    def __init__(self, plan: ComparisonPlan, folder: SweepFolder, runner: Runner) -> None:
        self._plan, self._folder, self._runner = plan, folder, runner

    def report(self) -> Report:
        plan, cells, numbers = self._plan, list(self._plan.cells()), itertools.count(1)
        if not self._folder.has_begun():
            check_plan(plan, tuning.trial_count(plan), self._dry_run)
        tuner, first = Tuner(plan, self._folder, self._runner), plan.shared.get("seed")
        tuner.tune()
        series = []
        for cell in cells:
            values = tuner.values_for(cell)
            runs = {}
            for seed in range(first or 0, (first or 0) + plan.seeds):
                number = next(numbers)
                label = f"{cell.label}, {'repeat' if first is None else 'seed'} {seed}"
                given = values | cell.given | ({} if first is None else {"seed": seed})
                heading = f"Run {number}/{len(cells) * plan.seeds}"
                runs[seed] = self._runner.run(
                    self._folder.run_folder("runs", number, label), given, heading, label
                )
            series.append(Series(variant=cell.variant, level=cell.level, runs=runs))
        tables = WordPairTables(series, self._folder, self._runner.inputs, self._runner.display)
        word_pairs = tables.release() if plan.word_pairs else []  # before any total is stated
        notes = sweep_notes(series, tuner.note())
        notes += tables.notes(word_pairs)
        return Report(
            title=plan.title, series=series, word_pairs=word_pairs, notes=notes, tuning=tuner.log
        )

    def _dry_run(self, given: Values) -> DryRun:
        where = {
            name: self._runner.transient[name]
            for name in self._runner.transient.keys() & {"device", "backend"}
        }
        with self._runner.open(given | where) as run:
            inputs = self._runner.inputs_of(run)
            costs, constants = planned_costs(
                run, inputs, self._runner.display, self._runner.workers
            )
            if not self._plan.word_pairs:
                return DryRun(costs, None)
            spent = run.ledger.costs() + Counter(costs)
            return DryRun(costs, table_budget(run.settings, constants, spent))
