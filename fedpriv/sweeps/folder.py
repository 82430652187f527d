"""A comparison's folder: its plan, its runs and what is drawn from them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.reports.figures import render
from fedpriv.reports.page import Report, html_page
from fedpriv.reports.panels import Charts
from fedpriv.reports.results import Table
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.reports.tables import curves_csv
from fedpriv.runs.store.documents import read_document, write_document
from fedpriv.runs.store.folder import RunFolder
from fedpriv.sweeps import INDEX_FILE
from fedpriv.sweeps.plan import ComparisonPlan

_IMAGE_FORMATS = ("png", "svg", "pdf")


@dataclass(frozen=True)
class _StoredSeries:
    variant: str
    level: str
    runs: dict[str, str]


@dataclass(frozen=True)
class _Results:
    """Where a finished comparison's runs are, by series and seed, and what goes with them."""

    series: list[_StoredSeries]
    notes: list[str]
    tuning: Table


@dataclass(frozen=True)
class _Index:
    """The content of comparison.json."""

    FORMAT: ClassVar[str] = "fedpriv-comparison"
    plan: ComparisonPlan
    results: _Results | None = None


class SweepFolder:
    """The files of one comparison. docs/compare.md describes them."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.index = self.path / INDEX_FILE
        self.page = self.path / "report.html"

    def run_folder(self, kind: str, number: int, label: str) -> RunFolder:
        """Return the folder of a run or a trial. Its number alone identifies it."""
        for manifest in sorted((self.path / kind).glob(f"{number:03d}-*/run.json")):
            return RunFolder(manifest.parent)  # whatever words an earlier release chose
        words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", label.lower().replace("ε", "epsilon"))
        return RunFolder(self.path / kind / "-".join([f"{number:03d}", *words])[:80])

    def has_begun(self) -> bool:
        """Say whether any run or trial may have released something."""
        return any(self.path.glob("*/*/run.json"))

    def discard(self, *, keep_folder: bool) -> None:
        """Remove what a comparison wrote that was refused before its first run."""
        self.index.unlink()
        RunFolder(self.path).lock.unlink(missing_ok=True)
        folders = [self.path / "runs", self.path / "tuning"]
        if not keep_folder:
            folders.append(self.path)
        for empty in folders:
            with suppress(OSError):
                empty.rmdir()

    def read_plan(self) -> ComparisonPlan:
        """Return the plan that this comparison began with."""
        return self._read().plan

    def write_plan(self, plan: ComparisonPlan, results: _Results | None = None) -> None:
        """Store the plan, and once every run has finished, where its results are."""
        write_document(self.index, _Index(plan, results))

    def write_results(self, plan: ComparisonPlan, report: Report) -> None:
        """Write the table, the figures and the page."""
        replace_file(self.path / "curves.csv", curves_csv(report.series))
        charts = Charts(report.series)
        panels = charts.panels()
        figures = {f"figures/{panel.name}": [panel] for panel in panels}
        if panels:
            (self.path / "figures").mkdir(exist_ok=True)
            figures["curves"] = charts.main_panels()
        for name, shown in figures.items():
            for kind, image in render(charts, shown, _IMAGE_FORMATS).items():
                replace_file(self.path / f"{name}.{kind}", image)
        replace_file(self.page, html_page(report))
        series = [_StoredSeries(one.variant, one.level, self._paths(one)) for one in report.series]
        self.write_plan(plan, _Results(series, list(report.notes), report.tuning))

    def read_report(self) -> Report:
        """Return the report of a finished comparison, with its runs read anew."""
        results = self._read().results
        if results is None:
            raise InputError(
                f"{self.path} is unfinished. Continue it with 'fedpriv compare', or report on "
                f"the folders in {self.path / 'runs'}."
            )
        series = [
            Series(variant=one.variant, level=one.level, runs=self._runs(one.runs))
            for one in results.series
        ]
        title = self.read_plan().title
        return Report(title=title, series=series, notes=results.notes, tuning=results.tuning)

    def _paths(self, series: Series) -> dict[str, str]:
        return {
            str(seed): run.folder.path.relative_to(self.path).as_posix()
            for seed, run in series.runs.items()
        }

    def _runs(self, paths: dict[str, str]) -> dict[int, StoredRun]:
        return {int(seed): StoredRun.read(RunFolder(self.path / p)) for seed, p in paths.items()}

    def _read(self) -> _Index:
        return read_document(self.index, _Index, "Restore it from a copy.")
