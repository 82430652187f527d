"""Making a comparison's runs, one after another on the same workers."""

from fedpriv.reports.report import Report, View
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.runs.engine.private_rounds import DivergenceError
from fedpriv.runs.tasks.family import Inputs
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.notes import sweep_notes
from fedpriv.sweeps.plan import ComparisonPlan, Values
from fedpriv.sweeps.preflight import check_plan
from fedpriv.sweeps.runner import Runner, open_runner
from fedpriv.sweeps.trials import Tuner
from fedpriv.sweeps.word_pair_tables import WordPairTables


def run_sweep(
    plan: ComparisonPlan,
    folder: SweepFolder,
    transient: Values,
    view: View,
    inputs: Inputs | None = None,
    *,
    write_results: bool = True,
) -> Report:
    """Make the runs that are missing, and write the table, the figures and the page."""
    view.check_families([cell.family for cell in plan.cells()])
    with open_runner(plan, transient, inputs or Inputs()) as runner:
        if not folder.has_begun() or folder.lacks_part_of(plan):
            check_plan(plan, folder, runner)
            folder.write_plan(plan)
        report = _report(plan, folder, runner, view)
        if write_results:
            runner.display.heading = ""
            runner.display.stage("Drawing the figures")
            folder.write_results(plan, report)
    return report


def _report(plan: ComparisonPlan, folder: SweepFolder, runner: Runner, view: View) -> Report:
    tuner = Tuner(plan, folder, runner)
    tuner.tune()
    planned = list(plan.runs())
    made: dict[int, StoredRun] = {}
    for run in planned:
        place = folder.run_folder("runs", run.number, run.label)
        given = tuner.values_for(run.cell) | run.cell.given | run.seeding
        heading = f"Run {run.number}/{len(planned)}"
        try:
            made[run.number] = runner.run(place, given, heading, run.label)
        except DivergenceError:  # which is a result too, and must not strand the other runs
            runner.display.announce(f"{heading}  {run.label}: diverged")
            made[run.number] = StoredRun.read(place)
    by_label = {
        cell.label: Series(
            variant=cell.variant,
            level=cell.level,
            runs={run.seed: made[run.number] for run in runs},
            has_ended=True,
        )
        for cell, runs in plan.runs_by_cell()
    }
    tables = WordPairTables(list(by_label.values()), folder, runner.inputs, runner.display)
    word_pairs = tables.release() if plan.word_pairs else []  # before any total is stated
    series = [by_label[cell.label] for cell in plan.cells()]
    return Report(
        title=plan.title,
        series=series,
        word_pairs=sorted(word_pairs, key=lambda one: one.epsilon),
        notes=[*sweep_notes(series, tuner.notes()), *tables.notes(word_pairs)],
        tuning=tuner.log(),
        view=view,
    )
