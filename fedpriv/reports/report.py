"""What a report is about: some series of runs, and the score to compare them by."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fedpriv.errors import InputError, require_choice, shown
from fedpriv.labelled_lines import Table
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series, metrics_of
from fedpriv.reports.word_pairs import SCORE, WordPairSeries
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.family import Metric, TaskFamily
from fedpriv.runs.tasks.registry import PERSONALIZATION

_MOST_LINES = 8


@dataclass(frozen=True, kw_only=True)
class View:
    """What the reader has asked to see. It changes no run."""

    metric: str | None = None  # by default the task's main one
    reach: float | None = None  # the score to reach; by default one that every variant does

    def __post_init__(self) -> None:
        is_number = isinstance(self.reach, int | float) and math.isfinite(self.reach)
        if self.reach is not None and not is_number:
            raise InputError(f"`reach` is {shown(self.reach)}; give a score, such as 0.1 for 10%.")

    def check_families(self, families: Sequence[TaskFamily]) -> None:
        """Refuse what these families cannot show, before they train. A Task's scores show later."""
        if all(family.metrics for family in families):
            metrics = {name: m for family in families for name, m in family.metrics.items()}
            self.choose(metrics | PERSONALIZATION)

    def choose(self, metrics: dict[str, Metric]) -> str:
        """Return the name of the score to compare by, or "" if there is none."""
        names = [name for name, metric in metrics.items() if not metric.is_baseline]
        if self.metric is not None:
            require_choice("metric", self.metric, names)
        name = self.metric or next(iter(names), "")
        if name and metrics[name].is_fraction and not 0 <= (self.reach or 0) <= 1:
            raise InputError(f"`reach` is {self.reach:g}; give a fraction, such as 0.1 for 10%.")
        return name


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a page shows."""

    title: str
    series: Sequence[Series]
    word_pairs: Sequence[WordPairSeries] = ()
    notes: Sequence[str] = ()  # on how to read the runs together
    tuning: Table = field(default_factory=lambda: Table([], []))
    view: View = field(default_factory=View)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """How each logged score is shown, with the one to compare by first."""
        metrics = metrics_of(self.series)
        chosen = self.view.choose(metrics)
        return dict(sorted(metrics.items(), key=lambda entry: entry[0] != chosen))

    @property
    def score(self) -> str:
        """The name of the score to compare by, or "" if nothing was scored."""
        return next(iter(self.metrics), "")

    @property
    def metric(self) -> Metric:
        """How that score is shown."""
        return self.metrics.get(self.score, Metric(title="Score", label="score"))

    @property
    def variants(self) -> list[str]:
        """The names of the variants."""
        return list(dict.fromkeys(one.variant for one in self.series))

    @property
    def leading_series(self) -> Sequence[Series]:
        """Those to draw together: if all would crowd, those at the largest budget or no noise."""
        noised = [one for one in self.series if one.has_noise and one.level]
        if len(self.series) <= _MOST_LINES or not noised:
            return self.series
        largest = max(noised, key=lambda one: one.epsilon).level
        return [one for one in self.series if one.level in ("", largest) or not one.has_noise]

    @property
    def comparable_word_pairs(self) -> Sequence[WordPairSeries]:
        """The word-pair tables, if they have the score to compare by."""
        return self.word_pairs if self.score == SCORE else ()


def report_of_runs(folders: Sequence[RunFolder]) -> Report:
    """Return the report of separate runs, each named by what sets its path apart."""
    common = os.path.commonpath([folder.path.parent for folder in folders])
    series = [
        Series(variant=str(folder.path.relative_to(common)), runs={0: StoredRun.read(folder)})
        for folder in folders
    ]
    if len(series) == 1:
        return Report(title=series[0].variant, series=series)
    alone = "Each ε is one run's alone. Runs on the same users cost more together."
    return Report(title=f"{len(series)} runs", series=series, notes=[alone])
