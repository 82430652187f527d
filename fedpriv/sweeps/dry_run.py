"""How many runs a comparison would make, and about how long they would take."""

import math
from dataclasses import dataclass

from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.timing import RunTimes, time_run
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.plan import ComparisonPlan, Values
from fedpriv.sweeps.preflight import Pending, check_plan
from fedpriv.sweeps.runner import Runner, open_runner

_TABLE_SECONDS, _REPORT_SECONDS = 1.5, 10.0


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """What `fedpriv compare --dry-run` reports."""

    runs: int  # that have not begun, like the trials and the tables
    trials: int
    word_pair_tables: int
    earlier_runs: int
    seconds: float


def dry_run(plan: ComparisonPlan, folder: SweepFolder, transient: Values) -> DryRun:
    """Check the plan as a real comparison would, and time a few rounds of each variant."""
    with open_runner(plan, transient, Inputs()) as runner:
        left = check_plan(plan, folder, runner)
        times: dict[str, RunTimes] = {}
        for pending in (*left.runs, *left.trials):
            if pending.count and pending.cell.variant not in times:
                times[pending.cell.variant] = _timed(pending, runner)
    runs, trials, tables = (
        sum(one.count for one in kind) for kind in (left.runs, left.trials, left.tables)
    )
    seconds = _REPORT_SECONDS + tables * _TABLE_SECONDS
    seconds += sum(one.count * times[one.cell.variant].run for one in left.runs if one.count)
    seconds += sum(one.count * times[one.cell.variant].trial for one in left.trials if one.count)
    return DryRun(
        runs=runs,
        trials=trials,
        word_pair_tables=tables,
        earlier_runs=len(list(plan.runs())) - runs,
        seconds=round(seconds, 1 - int(math.log10(seconds))),
    )


def _timed(pending: Pending, runner: Runner) -> RunTimes:
    with runner.open_unrecorded(pending.given) as run:
        return time_run(run, runner.inputs_of(run), runner.display, runner.workers)
