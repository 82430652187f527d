"""The charts of a comparison. Colour marks the variant, and the dash its level of privacy."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, PercentFormatter

from fedpriv.accounting.accountants import MOST_PRIVATE_EPSILON, format_delta, is_private
from fedpriv.accounting.caveats import is_void, zero_out_titles
from fedpriv.reports.series import Series, Spread, metrics_of, trivial_guess
from fedpriv.reports.word_pairs import WordPairSeries
from fedpriv.runs.output.per_user_plot import label_percentiles
from fedpriv.runs.tasks.registry import metric_named

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
_MARKERS = "osD^vP*X<>h"
_DASHES = ("-", (0, (5, 1.5)), (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)), (0, (8, 3)), (0, (2, 3)))
_HEADS = ("head10", "head50", "head100")
_MOST_LINES = 8  # of a name. The last swept setting, which tells variants apart, comes last.
GUESS = {"color": "0.45", "linewidth": 1.0, "linestyle": (0, (1, 3))}
WORD_PAIRS: dict[str, Any] = {"color": "#6A3D9A", "marker": "x"}  # which no variant has


@dataclass(frozen=True)
class Panel:
    """One chart."""

    name: str  # of its files
    title: str
    draw: Callable[[Axes], None]
    keyed: bool = True  # by the legend of variants and levels


class Charts:
    """Draws a set of series with the same style in every panel."""

    def __init__(self, series: Sequence[Series], word_pairs: Sequence[WordPairSeries] = ()) -> None:
        self.series, self.word_pairs = series, word_pairs
        self.variants = list(dict.fromkeys(s.variant for s in series))
        by_epsilon = sorted(series, key=lambda s: -s.epsilon)
        self.levels = list(dict.fromkeys(s.level for s in by_epsilon if s.level))
        labels = [s.label for s in series] + [one.label for one in word_pairs]
        self.row_labels = [fitted(label, 28) for label in labels]
        self._scores = metrics_of(series)
        self._score = next(iter(self._scores), "")
        self._metric = metric_named(self._score, self._scores)
        self.guess = trivial_guess(series)
        # A table has no rounds, so it is a level line there, if its dash can tell which it is.
        has_own_dashes = len({one.level for one in word_pairs}) == len(word_pairs)
        self._level_word_pairs = word_pairs if has_own_dashes else ()

    def panels(self) -> list[Panel]:
        """Return the charts that there is something to show in."""
        name = "Accuracy" if self._metric.is_fraction else self._metric.title
        scored, private = bool(self._score), any(math.isfinite(s.epsilon) for s in self.series)
        several = scored and len(self.series) > 1
        curve = (
            several
            and private
            and len({round(math.log1p(min(s.epsilon, 1e9)), 1) for s in self.series}) > 1
        )
        adapts = any(s.first.curve("clip_norm") for s in self.series)
        per_user = any(s.first.per_user for s in self.series)
        one_unit = len({s.first.family.work_unit for s in self.series}) == 1  # of computation
        candidates = [
            (curve, Panel("accuracy-epsilon", f"{name} against ε", self._against_epsilon)),
            (scored, Panel("accuracy-rounds", f"{name} against rounds", self._against_rounds)),
            (private, Panel("epsilon-rounds", "ε against rounds", self._epsilon_by_round)),
            (
                scored and one_unit,
                Panel("accuracy-work", f"{name} against computation", self._against_work),
            ),
            (several, Panel("final", f"{name} at the end", self._final, keyed=False)),
            ("head10" in self._scores, Panel("head-words", "Head words", self._heads, keyed=False)),
            (adapts, Panel("clip-norm", "Clip norm against rounds", self._clip_norm)),
            (per_user, Panel("per-user", "Accuracy for each held-out user", self._per_user)),
        ]
        return [panel for wanted, panel in candidates if wanted]

    def main_panels(self) -> list[Panel]:
        """Return the few charts that one figure shows above a common legend."""
        return [panel for panel in self.panels() if panel.keyed][:4]

    def shows_word_pairs(self, panel: Panel) -> bool:
        """Say whether a chart has the word-pair table in it, and so needs it in its legend."""
        if panel.name == "accuracy-epsilon":
            return bool(self.word_pairs)
        return panel.name.startswith("accuracy") and bool(self._level_word_pairs)

    def colour(self, variant: str) -> dict[str, Any]:
        """Return a variant's style. Its marker tells it apart without colour."""
        index = self.variants.index(variant)
        return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}

    def dash(self, level: str) -> dict[str, Any]:
        """Return a level's style."""
        return {"linestyle": _DASHES[self.levels.index(level) % len(_DASHES) if level else 0]}

    def _against_epsilon(self, axes: Axes) -> None:
        private = sorted((s for s in self.series if s.epsilon < math.inf), key=lambda s: s.epsilon)
        for variant in self.variants:
            own = [(s.epsilon, s.final(self._score)) for s in self.series if s.variant == variant]
            _by_epsilon(axes, own, self.colour(variant))
        _by_epsilon(axes, [(one.epsilon, one.top1) for one in self.word_pairs], WORD_PAIRS)
        axes.set(xscale="log", xlabel="True ε of one run" + _at_delta(private))
        ticks = sorted({float(f"{s.epsilon:.2g}") for s in private})
        gaps = np.diff(np.log(np.maximum(ticks, 1e-9)))
        if ticks[-1] < 1000 and all(gaps > 0.12 * gaps.sum()):  # or their labels would overlap
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.xaxis.set_minor_locator(NullLocator())
        if len(private) < len(self.series):
            axes.set_xlabel(axes.get_xlabel() + "; level lines: no noise")
        axes.set_xlabel(axes.get_xlabel() + _qualifiers(private))
        self._score_axis(axes)

    def _against_rounds(self, axes: Axes) -> None:
        self._by_round(axes, self._score, self.series)
        self._word_pair_levels(axes)
        self._score_axis(axes)

    def _against_work(self, axes: Axes) -> None:
        for series in self.series:
            run = series.first
            self._line(axes, series, self._score, run.work_per_round, run.public_work)
        axes.set_xlabel(self.series[0].first.family.work_unit)
        totals = [max(s.first.work_per_round * s.first.rounds, 1) for s in self.series]
        if max(totals) > 5 * min(totals):
            axes.set_xscale("log")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        self._word_pair_levels(axes)
        self._score_axis(axes)

    def _word_pair_levels(self, axes: Axes) -> None:
        for one in self._level_word_pairs:
            style = WORD_PAIRS | self.dash(one.level) | {"linewidth": 0.9, "markersize": 4}
            axes.axhline(one.top1.mean, markevery=[1], clip_on=False, **style)

    def _epsilon_by_round(self, axes: Axes) -> None:
        # A run that loses its guarantee midway would look the most private of all.
        private = [s for s in self.series if s.epsilon < math.inf]
        self._by_round(axes, "epsilon", private)
        if len(private) < len(self.series):
            axes.set_xlabel("Round; runs that end at ε = ∞ are left out")
        axes.set_xlabel(axes.get_xlabel() + _qualifiers(private))
        axes.set_ylabel("True ε" + _at_delta(private))
        if max(s.epsilon for s in private) > 50 * min(s.epsilon for s in private):
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.05 * max(s.epsilon for s in private) or 1)

    def _clip_norm(self, axes: Axes) -> None:
        clipped = [s for s in self.series if s.first.settings.privacy.clipping != "none"]
        self._by_round(axes, "clip_norm", clipped)
        for series in (s for s in clipped if not s.first.curve("clip_norm")):
            colour = self.colour(series.variant)["color"]
            axes.axhline(
                series.first.settings.privacy.clip_norm, color=colour, **self.dash(series.level)
            )
        axes.set(ylabel="Clip norm", ylim=(0, None))

    def _per_user(self, axes: Axes) -> None:
        for series in self.series:
            if (percentiles := series.percentiles()) is not None:
                style = self.colour(series.variant) | self.dash(series.level)
                axes.plot(percentiles, markersize=3.5, markevery=[10, 50, 90], **style)
        label_percentiles(axes)

    def _final(self, axes: Axes) -> None:
        for row, series in enumerate(self.series):
            finals = [run.scores.get(self._score, math.nan) for run in series.runs.values()]
            axes.plot(finals, [row] * len(finals), alpha=0.8, **self.colour(series.variant))
        for row, one in enumerate(self.word_pairs, start=len(self.series)):
            finals = [table.scores.top1 for table in one.tables.values()]
            axes.plot(finals, [row] * len(finals), alpha=0.8, **WORD_PAIRS)
        _name_rows(axes, self.row_labels)
        axes.set_xlabel(self._metric.title + ", a mark a run")
        if self._metric.is_fraction:
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(PercentFormatter(1))

    def _heads(self, axes: Axes) -> None:
        rows = range(len(self.series))
        for name, shade in zip(reversed(_HEADS), ("#c6dbef", "#6baed6", "#08519c"), strict=True):
            means = [series.final(name).mean for series in self.series]
            axes.barh(rows, means, 0.6, color=shade, label=f"{name[4:]} most frequent")
        _name_rows(axes, self.row_labels[: len(rows)])
        axes.set(xlim=(0, 10), xlabel="Of the top 10, among the")
        axes.figure.legend(
            loc="outside lower center", ncols=3, reverse=True, columnspacing=1, handlelength=1
        )

    def _by_round(self, axes: Axes, name: str, shown: Sequence[Series]) -> None:
        for series in shown:
            self._line(axes, series, name)
        axes.set(xlabel="Round", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))

    def _line(
        self, axes: Axes, series: Series, name: str, scale: float = 1, start: float = 0
    ) -> None:
        rounds, values = series.curves(name)
        style = self.colour(series.variant) | self.dash(series.level)
        # Each variant marks other points, so that lines which coincide still show.
        every = max(len(rounds) // 5, 1)
        marks = (self.variants.index(series.variant) * every // len(self.variants), every)
        places = start + rounds * scale
        axes.plot(places, values.mean(axis=0), markersize=3.5, markevery=marks, **style)
        bounds = (values.min(axis=0), values.max(axis=0))
        axes.fill_between(places, *bounds, color=style["color"], alpha=0.13, linewidth=0)

    def _score_axis(self, axes: Axes) -> None:
        axes.set_ylabel(self._metric.title)
        if self._metric.is_fraction:
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if self.guess is not None:
            axes.axhline(self.guess[1], **GUESS)  # type: ignore[arg-type]


def _by_epsilon(axes: Axes, finals: Sequence[tuple[float, Spread]], style: dict[str, Any]) -> None:
    """Draw one predictor's score at each ε as a curve, and without noise as a level line."""
    private = sorted((pair for pair in finals if pair[0] < math.inf), key=lambda pair: pair[0])
    scores = [final for _, final in private]
    bars = np.abs([[f.mean - f.least for f in scores], [f.most - f.mean for f in scores]])
    points = ([epsilon for epsilon, _ in private], [final.mean for final in scores])
    axes.errorbar(*points, bars, capsize=3, markersize=5, **style)
    for final in (final for epsilon, final in finals if epsilon == math.inf):
        axes.axhline(final.mean, color=style["color"], linewidth=1)
        axes.axhspan(final.least, final.most, color=style["color"], alpha=0.15, linewidth=0)


def _name_rows(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set_ylim(len(labels) - 0.5, -0.5)


def fitted(name: str, width: int) -> str:
    """Return a name that fits a figure, without the control characters that SVG forbids."""
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, width, max_lines=_MOST_LINES, placeholder="…")


def _qualifiers(series: Sequence[Series]) -> str:
    """Return further lines to stand under a chart of ε, where its values need them."""
    lines = ""
    if titles := zero_out_titles(charge for s in series for charge in s.costliest.ledger):
        lines += f"\n{titles}'s ε is for zeroing a user, not removing one"
    if not all(is_private(s.epsilon) for s in series):
        lines += f"\nAbove ε = {MOST_PRIVATE_EPSILON:g} a run is not private"
    caveats = {code for s in series for code in s.costliest.privacy["caveats"]}
    if is_void(caveats):
        lines += "\nTest users also trained, which voids ε"
    elif "partition" in caveats:
        lines += "\nε is for the made-up users of a partition"
    return lines


def _at_delta(series: Sequence[Series]) -> str:
    deltas = {s.costliest.guarantee.delta for s in series}
    return f" at δ = {format_delta(deltas.pop())}" if len(deltas) == 1 else ", each at its own δ"
