"""The charts of how the runs went, round by round. Each returns the legend of what it has drawn."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedpriv.reports.charts import style
from fedpriv.reports.charts.style import INK, WORD_PAIRS, Legend, Style
from fedpriv.reports.report import Report
from fedpriv.reports.series import Series
from fedpriv.reports.word_pairs import WORD_PAIR_TITLE


def against_rounds(report: Report, shown: Sequence[Series], axes: Axes) -> Legend:
    """Draw the score against the rounds."""
    for series in shown:
        _line(report, axes, series, report.score)
    _round_axis(axes)
    return _score_legend(report, shown, axes)


def against_work(report: Report, shown: Sequence[Series], axes: Axes) -> Legend:
    """Draw the score against the users' computation."""
    for series in shown:
        run = series.first
        _line(report, axes, series, report.score, run.work_per_round, run.public_work)
    axes.set_xlabel(shown[0].first.family.work_unit)
    totals = [max(s.first.work_per_round * s.first.rounds, 1) for s in shown]
    if max(totals) > 5 * min(totals):
        axes.set_xscale("log")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _score_legend(report, shown, axes)


def _score_legend(report: Report, shown: Sequence[Series], axes: Axes) -> Legend:
    """Add the baselines. A table has no rounds, so it is a level line with its level's dash."""
    keys, levels = style.line_keys(report, shown), {one.level for one in shown}
    tables = [one for one in report.comparable_word_pairs if one.level in levels]
    if tables and len({one.level for one in tables}) == len(tables):
        thin: Style = {"color": WORD_PAIRS["color"], "linewidth": 0.9}
        for one in tables:
            axes.axhline(one.sample.scores.mean(), **thin, **style.dash(report, one.level))
        variants = len({one.variant for one in shown})
        keys.insert(variants, (thin, tables[0].label if len(tables) == 1 else WORD_PAIR_TITLE))
    return Legend([*keys, *style.score_axis(report, axes)], _bands(shown))


def epsilon_by_round(report: Report, axes: Axes) -> Legend:
    """Draw how ε grows, with one line for all of the series that spend alike."""
    # A run that loses its guarantee midway would look the most private of all.
    private = [one for one in report.series if one.epsilon < math.inf]
    alike: dict[tuple[tuple[int, float], ...], list[Series]] = {}
    for one in private:
        alike.setdefault(tuple(one.costliest.curve("epsilon").items()), []).append(one)
    keys = []
    for curve, (first, *others) in alike.items():
        look, label = style.colour(report, first.variant), first.label
        if len(others) + 1 == len(report.variants) > 1:
            look, label = INK, ", ".join(filter(None, ("every variant", first.level)))
        elif others:
            label = "; ".join(one.label for one in (first, *others))
        look = look | style.dash(report, first.level) | {"marker": ""}
        axes.plot([number for number, _ in curve], [spent for _, spent in curve], **look)
        keys.append((look, label))
    _round_axis(axes)
    left_out = "; runs that end at ε = ∞ are left out" if len(private) < len(report.series) else ""
    axes.set_xlabel(f"Round{left_out}{style.qualifiers(private)}")
    axes.set_ylabel("True ε" + style.at_delta(private))
    if max(s.epsilon for s in private) > 50 * min(s.epsilon for s in private):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.05 * max(s.epsilon for s in private) or 1)
    return Legend(keys)


def clip_norm(report: Report, axes: Axes) -> Legend:
    """Draw the clip norms, of which some change."""
    clipped = [s for s in report.series if s.first.settings.privacy.clipping != "none"]
    for series in clipped:
        if series.first.curve("clip_norm"):
            _line(report, axes, series, "clip_norm")
            continue
        look = style.colour(report, series.variant) | style.dash(report, series.level)
        axes.axhline(series.first.settings.privacy.clip_norm, markersize=3.5, **look)
    _round_axis(axes)
    axes.set(ylabel="Clip norm", ylim=(0, None))
    return Legend(style.line_keys(report, clipped), _bands(clipped))


def _round_axis(axes: Axes) -> None:
    axes.set(xlabel="Round", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def _line(
    report: Report, axes: Axes, series: Series, name: str, scale: float = 1, start: float = 0
) -> None:
    rounds, values = series.curves(name)
    look = style.colour(report, series.variant) | style.dash(report, series.level)
    # Each variant marks other points, so that lines which coincide still show.
    every = max(len(rounds) // 5, 1)
    marks = (report.variants.index(series.variant) * every // len(report.variants), every)
    places = start + rounds * scale
    axes.plot(places, values.mean(axis=0), markersize=3.5, markevery=marks, **look)
    bounds = (values.min(axis=0), values.max(axis=0))
    axes.fill_between(places, *bounds, color=look["color"], alpha=0.13, linewidth=0)


def _bands(shown: Sequence[Series]) -> str:
    runs = max(len(one.runs) for one in shown)
    if runs == 1:
        return ""
    return f"Lines: means of {runs} runs. Bands: from the lowest run to the highest."
