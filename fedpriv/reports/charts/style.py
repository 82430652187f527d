"""How series look in every chart. Colour marks the variant, and the dash its level of privacy."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedpriv.accounting.accountants import MOST_PRIVATE_EPSILON, format_delta, is_private
from fedpriv.accounting.caveats import is_void, zero_out_titles
from fedpriv.reports.report import Report
from fedpriv.reports.series import Series, trivial_guess

Style = dict[str, Any]

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999933")
_MARKERS = "osD^vP*X<>h"
_DASHES = ("-", (0, (1, 1.2)), (0, (5, 1.5, 1, 1.5)), (0, (8, 3)), (0, (2, 3)), (0, (3, 1, 1, 1)))
_MOST_LINES = 8  # of a name. The last swept setting, which tells variants apart, comes last.
INK: Style = {"color": "0.2"}
NO_NOISE: Style = {"linestyle": (0, (4, 2))}
WORD_PAIRS: Style = {"color": "#6A3D9A", "marker": "x"}  # which no variant has
_GUESS: Style = {"color": "0.45", "linewidth": 1.0, "linestyle": (0, (1, 3))}


@dataclass(frozen=True)
class Legend:
    """What a chart has drawn."""

    keys: Sequence[tuple[Style, str]] = ()
    caption: str = ""  # what its bars or bands mean


def colour(report: Report, variant: str) -> Style:
    """Return a variant's style. Its marker tells it apart without colour."""
    index = report.variants.index(variant)
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def dash(report: Report, level: str) -> Style:
    """Return a level's style. The largest budget is a solid line."""
    by_epsilon = sorted(report.series, key=lambda one: -one.epsilon)
    noised = list(dict.fromkeys(one.level for one in by_epsilon if one.level and one.has_noise))
    if level and level not in noised:
        return NO_NOISE
    return {"linestyle": _DASHES[noised.index(level) % len(_DASHES) if level else 0]}


def line_keys(report: Report, shown: Sequence[Series]) -> list[tuple[Style, str]]:
    """Return the keys of some series' lines: their variants, and then their levels."""
    variants = dict.fromkeys(one.variant for one in shown)
    levels = dict.fromkeys(one.level for one in shown if one.level)
    return [
        *((colour(report, variant), variant) for variant in variants),
        *((INK | dash(report, level), level) for level in levels),
    ]


def score_axis(report: Report, axes: Axes) -> list[tuple[Style, str]]:
    """Label the score, and draw a trivial guess's if there is one. Return the key of that."""
    axes.set_ylabel(report.metric.title)
    if report.metric.is_fraction:
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    guess = trivial_guess(report.series)
    if guess is None or report.score != next(iter(report.series[0].first.family.metrics), None):
        return []
    low, high = axes.get_ylim()
    if guess[1] < low - 2 * (high - low):  # it would squeeze the curves together
        return []
    axes.axhline(guess[1], **_GUESS)
    return [(_GUESS, guess[0].label)]


def name_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label a chart that has a row for each of these, from the top down."""
    axes.set_yticks(range(len(labels)), [fitted(label, 30) for label in labels], fontsize=8)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    for text in axes.get_yticklabels():
        text.set_parse_math(False)


def fitted(name: str, width: int) -> str:
    """Return a name that fits a figure, without the control characters that SVG forbids."""
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return textwrap.fill(printable, width, max_lines=_MOST_LINES, placeholder="…")


def qualifiers(series: Sequence[Series]) -> str:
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


def at_delta(series: Sequence[Series]) -> str:
    """Return the words that follow ε on an axis."""
    deltas = {s.costliest.guarantee.delta for s in series}
    return f" at δ = {format_delta(deltas.pop())}" if len(deltas) == 1 else ", each at its own δ"
