"""Laying charts out, and turning them into image files."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedpriv.errors import InputError
from fedpriv.reports.panels import GUESS, WORD_PAIRS, Charts, Panel, fitted
from fedpriv.reports.word_pairs import WORD_PAIR_TITLE

_STYLE: dict[Any, Any] = {
    "font.size": 9.5,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "fedpriv",
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_WIDTH, _HEIGHT, _LINE = 4.8, 3.5, 0.19  # inches


class NotebookFigure(Figure):
    """A figure that shows in a notebook even if pyplot has never been used there."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        with _styled():
            self.savefig(image, format="png", dpi=100)
        return image.getvalue()


def overview(charts: Charts, panels: Sequence[Panel]) -> Figure:
    """Return a figure of the panels for the caller to show, change or save."""
    if not panels:
        raise InputError(
            "There is nothing to plot, since nothing was scored and there was no noise. Give the "
            "task an `evaluate`."
        )
    with _styled():
        return _figure(charts, panels)


def render(charts: Charts, panels: Sequence[Panel], formats: Sequence[str]) -> dict[str, bytes]:
    """Return a figure of the panels, two a row above one legend, in each of the file formats."""
    with _styled():
        figure = _figure(charts, panels)
        images = {}
        for kind in formats:
            image = io.BytesIO()
            figure.savefig(image, format=kind, dpi=200, metadata=_UNDATED.get(kind))
            images[kind] = image.getvalue()
    return images


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def _figure(charts: Charts, panels: Sequence[Panel]) -> Figure:
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    keys = _keys(charts, panels) if any(panel.keyed for panel in panels) else []
    longest = max((len(line) for _, label in keys for line in label.splitlines()), default=1)
    across = max(min(int(columns * _WIDTH / (0.75 + 0.07 * longest)), len(keys)), 1)
    row = 0.14 * max(_lines(charts.row_labels), 2)
    height = _HEIGHT if keys else max(2.6, 1.4 + row * len(charts.row_labels))
    legend_lines = -(-len(keys) // across) * _lines([label for _, label in keys])
    size = (columns * _WIDTH, rows * height + _LINE * legend_lines)
    figure = NotebookFigure(figsize=size, layout="constrained")
    for index, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, index, title=panel.title)
        panel.draw(axes)
        # A name with dollar signs is text, not a formula. Only logarithmic ticks are formulas.
        named = () if panel.keyed else axes.get_yticklabels()
        for text in (axes.title, axes.xaxis.label, axes.yaxis.label, *named):
            text.set_parse_math(False)
    if keys:
        handles, labels = zip(*keys, strict=True)
        legend = figure.legend(
            handles, labels, loc="outside lower center", ncols=across, handlelength=2.8
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _lines(labels: Sequence[str]) -> int:
    return max((label.count("\n") + 1 for label in labels), default=1)


def _keys(charts: Charts, panels: Sequence[Panel]) -> list[tuple[Line2D, str]]:
    styles: list[tuple[dict[str, Any], str]]
    styles = [(charts.colour(name) | {"markersize": 4}, name) for name in charts.variants]
    if any(map(charts.shows_word_pairs, panels)):
        name = charts.word_pairs[0].label if len(charts.word_pairs) == 1 else WORD_PAIR_TITLE
        styles.append((WORD_PAIRS | {"markersize": 4}, name))
    styles += [(charts.dash(level) | {"color": "0.2"}, level) for level in charts.levels]
    if charts.guess is not None and any(panel.name.startswith("accuracy") for panel in panels):
        styles.append((GUESS, charts.guess[0].label))
    return [(Line2D([], [], **style), fitted(name, 55)) for style, name in styles]
