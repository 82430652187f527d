"""The picture of how accuracy spreads over the held-out users."""

import io
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedpriv.runs.tasks.registry import PERSONALIZATION


def plot_per_user(per_user: Mapping[str, Any]) -> bytes:
    """Return a PNG of each percentile's accuracy, with and without any personalisation."""
    figure = Figure(figsize=(6, 4), dpi=130, layout="constrained")
    axes = figure.add_subplot(title=f"Accuracy for each of {per_user['users']:,} held-out users")
    axes.plot(per_user["percentiles"], ".-", markevery=[10, 50, 90], label="all of their data")
    for name, metric in PERSONALIZATION.items():
        if per_user.get(name):
            axes.plot(per_user[name]["percentiles"], "--", label=f"half of it, {metric.label}")
    if len(axes.lines) > 1:
        axes.legend(frameon=False)
    label_percentiles(axes)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def label_percentiles(axes: Axes) -> None:
    """Name the axes of a chart whose lines have an accuracy for each percentile."""
    axes.set(xlabel="Percentile of users", ylabel="One user's accuracy", xlim=(0, 100))
    axes.set_xticks([0, 10, 25, 50, 75, 90, 100])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
