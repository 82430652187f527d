"""Which charts a report has."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from matplotlib.axes import Axes

from fedpriv.reports.charts import curves, final_scores
from fedpriv.reports.charts.style import Legend, fitted
from fedpriv.reports.report import Report

_MAIN = ("accuracy-epsilon", "differences", "accuracy-rounds", "accuracy-work")


@dataclass(frozen=True)
class Panel:
    """One chart."""

    name: str  # of its files, whichever score it shows
    title: str
    draw: Callable[[Axes], Legend]


def panels_of(report: Report) -> list[Panel]:
    """Return the charts that there is something to show in."""
    series, panels = report.series, list(_score_panels(report))
    if any(math.isfinite(one.epsilon) for one in series):
        draw = partial(curves.epsilon_by_round, report)
        panels.append(Panel("epsilon-rounds", "ε against rounds", draw))
    if "head10" in report.metrics:
        panels.append(Panel("head-words", "Head words", partial(final_scores.head_words, report)))
    if any(one.first.curve("clip_norm") for one in series):
        draw = partial(curves.clip_norm, report)
        panels.append(Panel("clip-norm", "Clip norm against rounds", draw))
    if any(one.first.per_user for one in series):
        draw = partial(final_scores.per_user, report)
        panels.append(Panel("per-user", "Accuracy for each held-out user", draw))
    if any(one.first.projection for one in series):
        return [replace(panel, title=f"{panel.title} (a projection)") for panel in panels]
    return panels


def main_panels(report: Report) -> list[Panel]:
    """Return the few charts that one figure shows together."""
    panels = {panel.name: panel for panel in panels_of(report)}
    main = [panels[name] for name in _MAIN if name in panels]
    if len(main) in (0, 1, 3) and "epsilon-rounds" in panels:  # which then fills the free place
        main.append(panels["epsilon-rounds"])
    return main


def _score_panels(report: Report) -> Iterator[Panel]:
    if not report.score:
        return
    series, name, leading = report.series, report.metric.title, report.leading_series
    if len({round(math.log1p(min(one.epsilon, 1e9)), 1) for one in series}) > 1:
        draw = partial(final_scores.against_epsilon, report)
        yield Panel("accuracy-epsilon", f"{name} against ε", draw)
    if any(one.estimate.has_interval for one in final_scores.against_first_variant(report)):
        title = fitted(f"Difference from {report.variants[0]}", 32)
        yield Panel("differences", title, partial(final_scores.differences_by_row, report))
    draw = partial(curves.against_rounds, report, leading)
    yield Panel("accuracy-rounds", f"{name} against rounds", draw)
    if len({one.first.family.work_unit for one in series}) == 1:
        draw = partial(curves.against_work, report, leading)
        yield Panel("accuracy-work", f"{name} against computation", draw)
    shown = {one.level for one in leading}
    others = dict.fromkeys(one.level for one in series if one.level not in shown)
    for number, level in enumerate(others, start=2):
        draw = partial(curves.against_rounds, report, [s for s in series if s.level == level])
        yield Panel(f"accuracy-rounds-{number}", f"{name} against rounds at {level}", draw)
    if len(series) > 1:
        yield Panel("final", f"{name} at the end", partial(final_scores.each_run, report))
