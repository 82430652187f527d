"""The charts of how the runs ended. Each returns the legend of what it has drawn."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from fedpriv.reports.charts import style
from fedpriv.reports.charts.style import INK, NO_NOISE, WORD_PAIRS, Legend, Style
from fedpriv.reports.findings.conclusion import describe_intervals
from fedpriv.reports.findings.differences import Difference, differences
from fedpriv.reports.findings.intervals import Estimate
from fedpriv.reports.report import Report
from fedpriv.reports.word_pairs import WORD_PAIR_TITLE
from fedpriv.runs.output.per_user_plot import label_percentiles

_HEADS = {"head100": "#c6dbef", "head50": "#6baed6", "head10": "#08519c"}
_SHIFT = 0.015  # of the axis's width, between the variants' bars at one ε


def against_epsilon(report: Report, axes: Axes) -> Legend:
    """Draw each predictor's score at each ε as a curve, and without noise as a level line."""
    predictors = [
        (
            style.colour(report, variant),
            variant,
            [(s.epsilon, s.final(report.score)) for s in report.series if s.variant == variant],
        )
        for variant in report.variants
    ]
    if tables := report.comparable_word_pairs:
        finals = [(one.epsilon, one.sample.mean()) for one in tables]
        predictors.append((WORD_PAIRS, WORD_PAIR_TITLE, finals))
    private = sorted((s for s in report.series if s.epsilon < math.inf), key=lambda s: s.epsilon)
    ticks = sorted({float(f"{s.epsilon:.2g}") for s in private})
    has_bars = bool(intervals := describe_intervals(report))
    shift = max(ticks[-1] / max(ticks[0], 1e-9), 1) ** _SHIFT if has_bars else 1
    for place, (look, _, finals) in enumerate(predictors):
        _curve(axes, finals, look, shift ** (place - (len(predictors) - 1) / 2))
    label = f"True ε of one run{style.at_delta(private)}{style.qualifiers(private)}"
    axes.set(xscale="log", xlabel=label)
    gaps = np.diff(np.log(np.maximum(ticks, 1e-9)))
    if ticks[-1] < 1000 and all(gaps > 0.12 * gaps.sum()):  # or their labels would overlap
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    keys = [(look, name) for look, name, _ in predictors]
    if len(private) < len(report.series):
        keys.append((INK | NO_NOISE, "the same with no noise"))
    keys += style.score_axis(report, axes)
    return Legend(keys, f"Bars: {intervals}, set a little apart." if has_bars else "")


def _curve(axes: Axes, finals: Sequence[tuple[float, Estimate]], look: Style, shift: float) -> None:
    private = sorted((pair for pair in finals if pair[0] < math.inf), key=lambda pair: pair[0])
    places, scores = [shift * epsilon for epsilon, _ in private], [final for _, final in private]
    bars = [final.high - final.value for final in scores]
    axes.errorbar(places, [final.value for final in scores], bars, capsize=2, markersize=5, **look)
    for final in (final for epsilon, final in finals if epsilon == math.inf):
        axes.axhline(final.value, color=look["color"], linewidth=1.1, **NO_NOISE)


def against_first_variant(report: Report) -> list[Difference]:
    """Return the differences that their chart shows."""
    return [one for one in differences(report) if one.against == report.variants[0]]


def differences_by_row(report: Report, axes: Axes) -> Legend:
    """Draw each variant's difference from the first, with its interval."""
    found, scale = against_first_variant(report), 100 if report.metric.is_fraction else 1
    for row, one in enumerate(found):
        value, bar = one.estimate.value, one.estimate.high - one.estimate.value
        look = style.colour(report, one.variant)
        axes.errorbar([scale * value], [row], xerr=[scale * bar], capsize=2, markersize=5, **look)
    axes.axvline(0, linewidth=1, **INK)
    style.name_rows(axes, [one.label for one in found])
    unit = ", in points" if report.metric.is_fraction else ""
    axes.set_xlabel(report.metric.title + unit)
    caption = f"Bars: {describe_intervals(report)}. One that crosses 0 shows no clear difference."
    return Legend(caption=caption)


def each_run(report: Report, axes: Axes) -> Legend:
    """Draw a mark for each run's final score."""
    rows = [
        (one.label, one.sample(report.score), style.colour(report, one.variant))
        for one in report.series
    ]
    rows += [(one.label, one.sample, WORD_PAIRS) for one in report.comparable_word_pairs]
    for row, (_, sample, look) in enumerate(rows):
        axes.plot(sample.scores, [row] * len(sample.scores), alpha=0.8, linestyle="", **look)
    style.name_rows(axes, [label for label, *_ in rows])
    axes.set_xlabel(report.metric.title)
    if report.metric.is_fraction:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return Legend(caption="Each mark is one run.")


def head_words(report: Report, axes: Axes) -> Legend:
    """Draw how many of a model's likeliest words are frequent ones."""
    keys = []
    for name, shade in _HEADS.items():
        means = [series.final(name).value for series in report.series]
        axes.barh(range(len(means)), means, 0.6, color=shade)
        keys.append(({"color": shade, "linewidth": 6}, f"{name[4:]} most frequent"))
    style.name_rows(axes, [one.label for one in report.series])
    axes.set(xlim=(0, 10), xlabel="Of the top 10, among the")
    return Legend(keys[::-1])


def per_user(report: Report, axes: Axes) -> Legend:
    """Draw the accuracy of each percentile of users."""
    shown = [one for one in report.leading_series if one.first.per_user]
    for series in shown:
        if (percentiles := series.percentiles()) is not None:
            look = style.colour(report, series.variant) | style.dash(report, series.level)
            axes.plot(percentiles, markersize=3.5, markevery=[10, 50, 90], **look)
    label_percentiles(axes)
    return Legend(style.line_keys(report, shown))
