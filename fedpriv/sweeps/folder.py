"""A comparison's folder: its plan, its runs and what is drawn from them."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fedpriv.errors import InputError
from fedpriv.labelled_lines import Table
from fedpriv.reports.files import PAGE_FILE, write_report_files
from fedpriv.reports.report import Report
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.reports.word_pairs import StoredWordPairs, WordPairSeries
from fedpriv.runs.store.documents import read_document, write_document
from fedpriv.runs.store.folder import RunFolder
from fedpriv.sweeps import INDEX_FILE
from fedpriv.sweeps.earlier_plans import migrated
from fedpriv.sweeps.plan import ComparisonPlan


@dataclass(frozen=True)
class _StoredSeries:
    variant: str
    level: str
    runs: dict[str, str]


@dataclass(frozen=True)
class _StoredWordPairs:
    level: str
    tables: dict[str, str]


@dataclass(frozen=True)
class _Results:
    """Where a finished comparison's runs are, by series and seed, and what goes with them."""

    series: list[_StoredSeries]
    notes: list[str]
    tuning: Table
    word_pairs: list[_StoredWordPairs] = field(default_factory=list)


@dataclass(frozen=True)
class _Index:
    """The content of comparison.json."""

    FORMAT: ClassVar[str] = "fedpriv-comparison"
    VERSION: ClassVar[int] = 3  # `earlier_plans` completes the plans of versions 1 and 2
    plan: ComparisonPlan
    results: _Results | None = None


class SweepFolder:
    """The files of one comparison. docs/compare.md describes them."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.index = self.path / INDEX_FILE
        self.page = self.path / PAGE_FILE

    def run_folder(self, kind: str, number: int, label: str) -> RunFolder:
        """Return the folder of a run or a trial. Its number alone identifies it."""
        for name in (f"{number:03d}", f"{number:03d}-*"):  # whatever words were chosen then
            for manifest in sorted((self.path / kind).glob(f"{name}/run.json")):
                return RunFolder(manifest.parent)
        words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", label.lower().replace("ε", "epsilon"))
        return RunFolder(self.path / kind / "-".join([f"{number:03d}", *words])[:80])

    def word_pair_folder(self, beside: RunFolder) -> Path:
        """Return the folder of the word-pair table that stands beside a run. It has its number."""
        return self.path / "word-pairs" / beside.path.name.partition("-")[0]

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
        """Return the plan that this comparison follows."""
        plan = self._read().plan
        return migrated(plan) if plan.pretuned is None else plan

    def lacks_part_of(self, plan: ComparisonPlan) -> bool:
        """Say whether a plan adds runs or word-pair tables to the stored one."""
        stored = self.read_plan()
        return plan.extent != stored.extent or bool(plan.word_pairs) != bool(stored.word_pairs)

    def write_plan(self, plan: ComparisonPlan, results: _Results | None = None) -> None:
        """Store the plan, and once every run has finished, where its results are."""
        write_document(self.index, _Index(plan, results))

    def write_results(self, plan: ComparisonPlan, report: Report) -> None:
        """Write the table, the figures and the page."""
        write_report_files(self.path, report)
        series = [self._stored_series(one) for one in report.series]
        word_pairs = [self._stored_word_pairs(one) for one in report.word_pairs]
        self.write_plan(plan, _Results(series, list(report.notes), report.tuning, word_pairs))

    def read_report(self) -> Report:
        """Return the report of a finished comparison, with its runs read anew."""
        results = self._read().results
        if results is None:
            raise InputError(
                f"{self.path} is unfinished. Continue it with 'fedpriv compare', or report on "
                f"the folders in {self.path / 'runs'}."
            )
        series = [
            Series(variant=one.variant, level=one.level, runs=self._runs(one.runs), has_ended=True)
            for one in results.series
        ]
        word_pairs = [
            WordPairSeries(level=one.level, tables=self._tables(one.tables))
            for one in results.word_pairs
        ]
        return Report(
            title=self._read().plan.title,
            series=series,
            word_pairs=word_pairs,
            notes=results.notes,
            tuning=results.tuning,
        )

    def _stored_series(self, series: Series) -> _StoredSeries:
        paths = {str(seed): self._relative(run.folder.path) for seed, run in series.runs.items()}
        return _StoredSeries(series.variant, series.level, paths)

    def _stored_word_pairs(self, series: WordPairSeries) -> _StoredWordPairs:
        paths = {str(seed): self._relative(table.path) for seed, table in series.tables.items()}
        return _StoredWordPairs(series.level, paths)

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _tables(self, paths: dict[str, str]) -> dict[int, StoredWordPairs]:
        return {int(seed): StoredWordPairs.read(self.path / path) for seed, path in paths.items()}

    def _runs(self, paths: dict[str, str]) -> dict[int, StoredRun]:
        return {int(seed): StoredRun.read(RunFolder(self.path / p)) for seed, p in paths.items()}

    def _read(self) -> _Index:
        return read_document(self.index, _Index, "Restore it from a copy.")
