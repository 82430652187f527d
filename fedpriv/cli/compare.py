"""`fedpriv compare`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedpriv.cli.options import Json, MetricName, Reach, answer, resumable, setting_flags
from fedpriv.errors import warn
from fedpriv.labelled_lines import format_duration, format_result
from fedpriv.runs.store.folder import new_folder_name

if TYPE_CHECKING:
    from fedpriv.reports.report import Report
    from fedpriv.sweeps.folder import SweepFolder
    from fedpriv.sweeps.plan import ComparisonPlan


@setting_flags()
def compare(
    config: Annotated[Path | None, Argument(help="A TOML file of settings and sweeps.")] = None,
    epsilons: Annotated[str | None, Option(help="The budgets. Default: 2,4,8.")] = None,
    seeds: Annotated[
        int | None, Option(help="Runs of each. Default: 3, but 2 with --ledger.")
    ] = None,
    trials: Annotated[
        int | None,
        Option(help="Tuning runs for each variant. Default: 7, or none on the default corpus."),
    ] = None,
    baseline: Annotated[
        bool | None,
        Option("--baseline/--no-baseline", help="Also run without noise. Default: yes."),
    ] = None,
    word_pairs: Annotated[
        bool | None,
        Option(
            "--word-pairs/--no-word-pairs",
            help="Also release a private table of word pairs at each budget, as a baseline for the "
            "LSTM. Default: yes, but not with --ledger, which it would be charged to.",
        ),
    ] = None,
    all_variants: Annotated[
        bool | None,
        Option(
            "--all-variants",
            help="Run FedAvg, FedSGD on one batch and FedSGD on all data. That is the default, "
            "but with --ledger only one FedSGD is run.",
        ),
    ] = None,
    metric: MetricName = None,
    reach: Reach = None,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Only check the plan, count its runs and estimate their time."),
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Compare DP-FedAvg and DP-FedSGD at equal ε, or sweep any settings that CONFIG names.

    The same command with the same --out continues after an interruption. With more --seeds, other
    --epsilons or further variants, it adds their runs and repeats none.
    """
    from fedpriv.reports.report import View
    from fedpriv.sweeps.folder import SweepFolder
    from fedpriv.sweeps.opening import open_sweep, plan_for
    from fedpriv.sweeps.plan import read_plan

    options = {"epsilons": epsilons, "seeds": seeds, "trials": trials, "baseline": baseline}
    options |= {"word_pairs": word_pairs, "all_variants": all_variants}
    asked, transient = read_plan(config, flags | options)
    folder = SweepFolder(transient.pop("out", None) or new_folder_name())
    resume, view = transient.pop("resume", False), View(metric=metric, reach=reach)
    if asked.left_out and not folder.index.exists():
        further = {"seeds": "`seeds` 3", "all_variants": "`all_variants`"}
        warn(
            "To spare the `ledger`, this makes fewer runs than the default comparison. For all of "
            f"them, add {' and '.join(further[option] for option in asked.left_out)}."
        )
    if dry_run:
        _answer_dry_run(json, plan_for(asked, folder, resume=resume), folder, transient)
        return
    with resumable(folder.index, "compare"), open_sweep(asked, folder, resume=resume) as plan:
        from fedpriv.sweeps.running import run_sweep

        report = run_sweep(plan, folder, transient, view)
    _answer_report(json, report, folder)


def _answer_dry_run(
    json: bool, plan: "ComparisonPlan", folder: "SweepFolder", transient: dict[str, Any]
) -> None:
    from fedpriv.sweeps.dry_run import dry_run

    with redirect_stdout(sys.stderr):
        found = dry_run(plan, folder, transient)
    earlier = f", beside {found.earlier_runs:,} that have begun" if found.earlier_runs else ""
    rows = [
        ("Variants", "; ".join(plan.variants)),
        ("Runs", f"{found.runs:,}{earlier}"),
        ("Tuning trials", f"{found.trials:,}"),
        ("Word-pair tables", f"{found.word_pair_tables:,}"),
        ("Likely time", f"about {format_duration(found.seconds)}"),
    ]
    notes = [
        "The time is from a few rounds of each variant on this machine, without any public rounds.",
        "Nothing was charged, and those rounds' results were thrown away.",
    ]
    answer(json, asdict(found), format_result(rows, notes))


def _answer_report(json: bool, report: "Report", folder: "SweepFolder") -> None:
    from fedpriv.reports.findings.conclusion import conclusion
    from fedpriv.reports.findings.differences import difference_rows
    from fedpriv.reports.findings.reach import reach_rows
    from fedpriv.reports.results import overall_notes, results_text
    from fedpriv.reports.word_pairs import word_pair_rows

    facts = {
        "out": str(folder.path),
        "conclusion": conclusion(report),
        "differences": difference_rows(report),
        "reach": reach_rows(report),
        "runs": _runs(report),
        "word_pairs": word_pair_rows(report.word_pairs),
        "tuning": [dict(zip(report.tuning.header, row, strict=True)) for row in report.tuning.rows],
        "notes": overall_notes(report),
    }
    answer(json, facts, f"\n{results_text(report)}\n\nReport: {folder.page}")


def _runs(report: "Report") -> list[dict[str, Any]]:
    return [
        {
            "variant": series.variant,
            "algorithm": run.settings.training.algorithm,
            "target_epsilon": run.settings.privacy.epsilon,
            "seed": seed,
            **run.identity.facts(),
            **run.privacy,
            "projection": run.projection,
            "metrics": run.scores,
            "per_user": run.per_user,
            "notes": run.notes,
            "out": str(run.folder.path),
        }
        for series in report.series
        for seed, run in series.runs.items()
    ]
