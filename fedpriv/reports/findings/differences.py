"""The differences between variants, at each level of privacy that they share."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from fedpriv.labelled_lines import Table
from fedpriv.reports.findings.intervals import Estimate
from fedpriv.reports.report import Report
from fedpriv.reports.series import Series
from fedpriv.runs.tasks.family import Metric

UNCLEAR, DIVERGED = "no clear difference", "diverged"


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A variant's final score less that of another, at one level of privacy."""

    variant: str
    against: str
    level: str
    target_epsilon: float | None  # infinite without noise, and None unless both had one budget
    estimate: Estimate
    metric: Metric
    is_at_equal_epsilon: bool  # which variants that set their own noise need not be

    @property
    def label(self) -> str:
        """The variant with its level."""
        return ", ".join(filter(None, (self.variant, self.level)))

    @property
    def verdict(self) -> str:
        """Whether the variant is "better" or "worse", if the interval leaves out zero."""
        if not math.isfinite(self.estimate.value):
            return DIVERGED
        if not (self.estimate.low > 0 or self.estimate.high < 0):
            return UNCLEAR
        return "better" if (self.estimate.low > 0) == self.metric.higher_is_better else "worse"


def differences(report: Report) -> list[Difference]:
    """Return each variant against each earlier one, at every level that both were run at."""
    if not report.score:
        return []
    scored = [one for one in report.series if report.score in one.first.scores or one.has_diverged]
    pairs = [(a, b) for a, b in itertools.combinations(scored, 2) if a.level == b.level]
    pairs.sort(key=lambda pair: [report.variants.index(one.variant) for one in pair])
    return [
        Difference(
            variant=own.variant,
            against=other.variant,
            level=own.level,
            target_epsilon=_common_budget(own, other),
            estimate=own.sample(report.score).minus(other.sample(report.score)),
            metric=report.metric,
            is_at_equal_epsilon=math.isclose(own.epsilon, other.epsilon, rel_tol=0.05),
        )
        for other, own in pairs
    ]


def _common_budget(one: Series, other: Series) -> float | None:
    budget = one.first.target_epsilon
    return budget if budget == other.first.target_epsilon else None


def difference_rows(report: Report) -> list[dict[str, Any]]:
    """Return the rows of differences.csv. An end that is not known is None."""
    return [
        {
            "variant": one.variant,
            "against": one.against,
            "target_epsilon": one.target_epsilon,
            "difference": one.estimate.value,
            "low": one.estimate.low if one.estimate.has_interval else None,
            "high": one.estimate.high if one.estimate.has_interval else None,
            "metric": report.score,
            "level": one.level,
            "verdict": one.verdict,
            "includes_test_users": one.estimate.includes_users,
        }
        for one in differences(report)
    ]


def differences_table(report: Report) -> Table:
    """Return the differences for people."""
    rows = []
    for one in differences(report):
        found = one.estimate
        value, low, high = (_signed(one.metric, x) for x in (found.value, found.low, found.high))
        cell = f"{value} ({low} to {high})" if found.has_interval else value
        against = one.against + ("" if one.is_at_equal_epsilon else " (at another ε)")
        rows.append([one.label, against, cell, one.verdict])
    unit = ", in points" if report.metric.is_fraction else ""
    return Table(["Run", "Against", f"Difference{unit}", "Verdict"], rows)


def _signed(metric: Metric, value: float) -> str:
    if not math.isfinite(value):
        return "unknown"
    return f"{100 * value:+.2f}" if metric.is_fraction else f"{value:+.3g}"
