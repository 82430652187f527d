"""The figure of a spectrum."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter


def plot_spectrum(facts: Mapping[str, Any]) -> bytes:
    """Return a PNG of the singular values and their power law."""
    figure = Figure(figsize=(6, 4), dpi=150, layout="constrained")
    title = f"{facts['updates']:,} updates of {facts['parameters']:,} parameters"
    if facts["nonprivate"]:
        title += " (NOT PRIVATE)"
    draw_spectrum(figure.subplots(), facts, title)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def draw_spectrum(axes: Axes, facts: Mapping[str, Any], title: str) -> None:
    """Draw the values, the fitted line, and the slope below which noise stops mattering."""
    values = facts["singular_values"]
    ranks = np.arange(1.0, len(values) + 1)
    axes.loglog(ranks, values, ".", color="#0072B2", label="singular values")
    if facts["slope"] is not None:
        first = np.exp(facts["intercept"])
        label = f"slope {facts['slope']:.2f}, R² = {facts['r_squared']:.2f}"
        axes.plot(ranks, first * ranks ** facts["slope"], color="#D55E00", label=label)
        axes.plot(ranks, first * ranks**-0.5, ":", color="0.45", label="slope -0.5")
    axes.set(title=title, xlabel="Rank", ylabel="Singular value")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left", fontsize="small")
