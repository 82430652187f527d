"""The figure of an audit's exposures."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedpriv.analysis.exposure import CANDIDATES

_STYLES = {"private": ("#0072B2", "o"), "non-private": ("#D55E00", "s")}


def plot_exposure(runs: Mapping[str, Sequence[Mapping[str, Any]]], claim: str) -> bytes:
    """Return a PNG with a panel for each number of repetitions, and a mark for each phrase."""
    repetitions = sorted({kind["repetitions"] for kinds in runs.values() for kind in kinds})
    figure = Figure(figsize=(9, 3.8), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(repetitions), sharey=True, squeeze=False)[0]
    for axes, times in zip(panels, repetitions, strict=True):
        for offset, (name, kinds) in zip((-0.06, 0.06), runs.items(), strict=False):
            shown = [kind for kind in kinds if kind["repetitions"] == times]
            values, places = np.array([kind["exposures"] for kind in shown]), np.arange(len(shown))
            colour, marker = _STYLES[name]
            label = f"{name}, {claim}" if name == "private" else name
            axes.plot(places + offset, values, marker, color=colour, alpha=0.3, markersize=4)
            axes.plot(
                places + offset, np.median(values, axis=1), color=colour, marker=marker, label=label
            )
            axes.set_xticks(places, [str(kind["holders"]) for kind in shown])
        axes.axhline(1, color="0.45", linewidth=1, linestyle=":", label="chance")
        axes.axhline(
            math.log2(CANDIDATES), color="0.45", linewidth=1, linestyle="--", label="ranked first"
        )
        title = "Written once by each" if times == 1 else f"Written {times} times by each"
        axes.set(title=title, xlabel="Users who hold the phrase", ylim=(-0.3, None))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Exposure in bits; lines join medians")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
