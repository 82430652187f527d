"""`fedpriv compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedpriv.cli.options import Json, answer, resumable, setting_flags
from fedpriv.runs.store.folder import new_folder_name

if TYPE_CHECKING:
    from fedpriv.reports.page import Report


@setting_flags()
def compare(
    config: Annotated[Path | None, Argument(help="A TOML file of settings and sweeps.")] = None,
    epsilons: Annotated[str | None, Option(help="The budgets. Default: 2,4,8.")] = None,
    seeds: Annotated[int | None, Option(help="Runs of each. Default: 2.")] = None,
    trials: Annotated[
        int | None,
        Option(help="Tuning runs for each algorithm. Default: 7, or none on the default corpus."),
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
    json: Json = False,
    **flags: Any,
) -> None:
    """Compare DP-FedAvg and DP-FedSGD at equal ε, or sweep any settings that CONFIG names.

    The same command with the same --out continues after an interruption.
    """
    from fedpriv.sweeps.folder import SweepFolder
    from fedpriv.sweeps.opening import open_sweep
    from fedpriv.sweeps.plan import read_plan

    options = {"epsilons": epsilons, "seeds": seeds, "trials": trials, "baseline": baseline}
    asked, transient = read_plan(config, flags | options | {"word_pairs": word_pairs})
    folder = SweepFolder(transient.pop("out", None) or new_folder_name())
    resume = transient.pop("resume", False)
    with resumable(folder.index, "compare"), open_sweep(asked, folder, resume=resume) as plan:
        from fedpriv.reports.results import relation_notes, results_text
        from fedpriv.reports.word_pairs import word_pair_rows
        from fedpriv.sweeps.running import run_sweep

        report = run_sweep(plan, folder, transient)
    notes = [*relation_notes(report.series), *report.notes]
    facts = {
        "out": str(folder.path),
        "runs": _runs(report),
        "word_pairs": word_pair_rows(report.word_pairs),
        "notes": notes,
    }
    text = results_text(report.series, report.word_pairs, notes)
    answer(json, facts, f"\n{text}\n\nReport: {folder.page}")


def _runs(report: "Report") -> list[dict[str, Any]]:
    return [
        {
            "variant": series.variant,
            "algorithm": run.settings.training.algorithm,
            "target_epsilon": run.settings.privacy.epsilon,
            "seed": seed,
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
