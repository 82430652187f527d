"""Laying charts out, and turning them into image files."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from fedpriv.errors import InputError
from fedpriv.reports.charts.panels import Panel
from fedpriv.reports.charts.style import Legend, fitted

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
    "legend.fontsize": 8.5,
    "legend.title_fontsize": 8.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "fedpriv",
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_WIDTH, _HEIGHT, _LINE = 4.8, 3.4, 0.18  # inches
_CAPTION_WIDTH = 72  # letters


class NotebookFigure(Figure):
    """A figure that shows in a notebook even if pyplot has never been used there."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        with _styled():
            self.savefig(image, format="png", dpi=100)
        return image.getvalue()


def overview(panels: Sequence[Panel]) -> Figure:
    """Return a figure of the panels for the caller to show, change or save."""
    if not panels:
        raise InputError(
            "There is nothing to plot, since nothing was scored and there was no noise. Give the "
            "task an `evaluate`."
        )
    with _styled():
        return _figure(panels)


def render(panels: Sequence[Panel], formats: Sequence[str]) -> dict[str, bytes]:
    """Return a figure of the panels, two a row, in each of the file formats."""
    with _styled():
        figure = _figure(panels)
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


def _figure(panels: Sequence[Panel]) -> Figure:
    """Return the panels in a grid. Each has a legend of its own, which names just what it shows."""
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = NotebookFigure(layout="constrained")
    places = figure.subfigures(rows, columns, squeeze=False).flat
    height = max(_draw(panel, place) for panel, place in zip(panels, places, strict=False))
    figure.set_size_inches(columns * _WIDTH, rows * height)
    return figure


def _draw(panel: Panel, place: SubFigure) -> float:
    """Draw a panel, and return the height that it needs."""
    axes = place.add_subplot(title=panel.title)
    legend = panel.draw(axes)
    # A name with dollar signs is text, not a formula. Only logarithmic ticks are formulas.
    for text in (axes.title, axes.xaxis.label, axes.yaxis.label):
        text.set_parse_math(False)
    named_rows = [text.get_text() for text in axes.get_yticklabels() if not text.get_parse_math()]
    height = max(_HEIGHT, 1.2 + (0.06 + 0.14 * _lines(named_rows)) * len(named_rows))
    return height + _LINE * _add_legend(legend, place)


def _add_legend(legend: Legend, place: SubFigure) -> int:
    """Put the caption and the keys under a panel, and return their number of lines."""
    caption = fitted(legend.caption, _CAPTION_WIDTH)
    labels = [fitted(label, 55) for _, label in legend.keys]
    if not (labels or caption):
        return 0
    handles = [Line2D([], [], markersize=4, **look) for look, _ in legend.keys]
    longest = max((len(line) for label in labels for line in label.splitlines()), default=1)
    across = max(min(int(_WIDTH / (0.65 + 0.065 * longest)), len(labels)), 1)
    drawn = place.legend(
        handles or [Line2D([], [], linestyle="")],
        labels or [" "],
        title=caption or None,
        loc="outside lower center",
        ncols=across,
        handlelength=2.8,
        columnspacing=1.2,
    )
    for text in drawn.get_texts():
        text.set_parse_math(False)
    return len(caption.splitlines()) + -(-len(labels) // across) * _lines(labels)


def _lines(labels: Sequence[str]) -> int:
    return max((label.count("\n") + 1 for label in labels), default=1)
