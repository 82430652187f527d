"""`compare`, and what it returns."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fedpriv.api.keywords import SettingKeywords
from fedpriv.api.run import Run, stored_run
from fedpriv.api.signatures import listing_settings
from fedpriv.api.temporary import temporary_folder
from fedpriv.errors import InputError, printable
from fedpriv.reports.findings.conclusion import conclusion
from fedpriv.reports.findings.differences import difference_rows
from fedpriv.reports.findings.reach import reach_rows
from fedpriv.reports.notebook import comparison_html
from fedpriv.reports.report import Report, View
from fedpriv.reports.results import overall_notes, results_text
from fedpriv.reports.word_pairs import word_pair_rows
from fedpriv.runs.simulation import split_inputs, with_inputs
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.opening import open_sweep
from fedpriv.sweeps.plan import read_plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedpriv.training.task import Task


class Comparison:
    """The runs of a comparison, side by side.

    Attributes:
        conclusion: What was found, in sentences.
        differences: The rows of differences.csv: each pair of variants, with a 95% interval.
        reach: The rows of reach.csv: the rounds, computation and ε that a score took.
        runs: The run of each seed, under the label of its variant and budget.
        table: A dictionary for each run, with its variant, its guarantee and its final scores.
        word_pairs: The same for each release of the word-pair table, the baseline for text.
        notes: What the runs' ε do not add up to, and how their settings were chosen.
        out: The comparison's folder, or None.
    """

    def __init__(self, report: Report, out: Path | None, task: "Task | str | None") -> None:
        self._report, self.out = report, out
        self.conclusion, self.notes = conclusion(report), overall_notes(report)
        self.differences, self.reach = difference_rows(report), reach_rows(report)
        self.runs: dict[str, list[Run]] = _RunsByLabel()
        self.table: list[dict[str, Any]] = []
        self.word_pairs = word_pair_rows(report.word_pairs)
        for series in report.series:
            own = task or series.first.settings.architecture.task  # which the caller has named
            self.runs[series.label] = [
                stored_run(run, own, is_temporary=out is None) for run in series.runs.values()
            ]
            for seed, run in series.runs.items():
                target = run.settings.privacy.epsilon
                row = {"variant": series.variant, "target_epsilon": target, "seed": seed}
                row |= run.privacy
                self.table.append(row | {k: v for k, v in run.scores.items() if k not in row})

    def plot(self, metric: str | None = None) -> "Figure":
        """Return a figure of a score against ε, rounds and computation; by default the main one."""
        from fedpriv.reports.charts.figures import overview
        from fedpriv.reports.charts.panels import main_panels

        report = self._report if metric is None else replace(self._report, view=View(metric=metric))
        return overview(main_panels(report))

    def __repr__(self) -> str:
        return printable(results_text(self._report))

    def _repr_html_(self) -> str:
        return comparison_html(self._report)


class _RunsByLabel(dict[str, list[Run]]):
    """Also knows "FedSGD, ε = 4", the label from before there were two kinds of FedSGD."""

    def __missing__(self, label: str) -> list[Run]:
        for kind in ("FedSGD (all data)", "FedSGD (one batch)"):
            if (renamed := label.replace("FedSGD", kind, 1)) in self:
                return self[renamed]
        raise KeyError(label)


@listing_settings
def compare(
    task: "Task | str | None" = None,
    *,
    config: str | os.PathLike[str] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    epsilons: Iterable[float] | float | None = None,
    seeds: int | None = None,
    trials: int | None = None,
    baseline: bool | None = None,
    word_pairs: bool | None = None,
    all_variants: bool | None = None,
    metric: str | None = None,
    reach: float | None = None,
    title: str | None = None,
    **settings: Unpack[SettingKeywords],
) -> Comparison:
    """Run some variants of the settings at equal ε, each with several seeds.

    The other keywords are the settings that all runs share, as in `simulate`. The same call with
    the same `out` continues after an interruption, and repeats no finished run. Further seeds,
    budgets or variants in it are added to the comparison.

    Args:
        task: A Task, or its name as module:name. Without one, a built-in model is trained.
        config: A TOML file of settings and sweeps, which the keywords override.
        variants: Each variant's own settings, by its name. Default: FedAvg, FedSGD on one batch,
            and FedSGD on all of a user's data.
        epsilons: The budgets. Default: 2, 4 and 8.
        seeds: The number of runs of each variant at each budget. Default: 3, or 2 with a `ledger`.
        trials: The number of tuning runs for each variant. Default: none if `variants` are given.
        baseline: Whether to run without noise too. Default: yes.
        word_pairs: Whether to release a private table of word pairs at each budget, as a baseline
            for the LSTM. Default: yes, but not with a `ledger`, which it would be charged to.
        all_variants: Whether to run all three default variants. Default: yes, but only one FedSGD
            with a `ledger`.
        metric: The score to compare by. Default: the task's first, such as top1.
        reach: The value of that score whose cost is reported. Default: one that all variants reach.
        title: The heading of the report.
    """
    inputs, given = split_inputs(task, settings)
    view = View(metric=metric, reach=reach)
    if isinstance(epsilons, Iterable) and not isinstance(epsilons, str):
        epsilons = list(epsilons)
    options: dict[str, Any] = {"epsilons": epsilons, "seeds": seeds, "trials": trials}
    options |= {"baseline": baseline, "word_pairs": word_pairs, "title": title}
    options |= {"all_variants": all_variants}
    asked, transient = read_plan(
        config, given | options, variants, has_task_object=inputs.has_task_object
    )
    if inputs.has_task_object and any("task" in own for own in asked.variants.values()):
        raise InputError("A variant names a `task` too; name the task of every variant instead.")
    asked = replace(asked, shared=with_inputs(asked.shared, inputs))
    out, resume = transient.pop("out", None), transient.pop("resume", False)
    if resume and out is None:
        raise InputError("`resume` needs the comparison's folder as `out`.")
    folder = SweepFolder(out or temporary_folder())
    with open_sweep(asked, folder, resume=resume) as plan:
        # Torch and Flower take seconds to load, so bad settings are refused before they do.
        from fedpriv.sweeps.running import run_sweep

        report = run_sweep(plan, folder, transient, view, inputs, write_results=out is not None)
    return Comparison(report, None if out is None else folder.path, inputs.task)
