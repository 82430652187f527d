"""Draw the figures of docs/results/public-studies.md from the studies' results.json files."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedpriv.analysis.spectrum_plot import draw_spectrum

_BLUE, _ORANGE = "#0072B2", "#D55E00"
Study = dict[str, list[dict[str, Any]]]  # summaries by variant, one for each seed


def _accuracies(axes: Axes, study: Study, colour: str = _BLUE, label: str = "") -> None:
    """Draw each variant's mean, with a bar from its lowest seed to its highest."""
    scores = [100 * np.array([run["top1"] for run in runs]) for runs in study.values()]
    bars = np.abs([[s.mean() - s.min() for s in scores], [s.max() - s.mean() for s in scores]])
    means = [s.mean() for s in scores]
    axes.errorbar(list(study), means, bars, fmt="o", color=colour, capsize=3, label=label)


def public_figure(results: dict[str, Any]) -> Figure:
    """Return accuracy against the public share, the switch, the weight and the cohort."""
    figure = Figure(figsize=(9, 6), dpi=130, layout="constrained")
    panels = figure.subplots(2, 2, sharey=True).ravel()
    shares, alone = dict(results["shares"]), results["public only"]
    ceiling, floor = shares.pop("non-private"), shares["0%"]
    switch = results["switch"] | {"0%": floor, "50%": shares["10%"]}
    _accuracies(panels[0], shares, label="with private rounds at ε = 8")
    _accuracies(panels[0], {n: alone[n] for n in shares if n in alone}, _ORANGE, "public only")
    _accuracies(panels[1], dict(sorted(switch.items(), key=lambda item: int(item[0][:-1]))))
    _accuracies(panels[2], results["mixing"])
    _accuracies(panels[3], results["cohort"])
    labels = (
        "Public users",
        "Share of the updates before the switch; 10% public",
        "Weight of the public update; 10% public",
        "Users a round; private rounds alone",
    )
    for axes, label in zip(panels, labels, strict=True):
        for runs, name, style in ((ceiling, "no noise", "--"), (floor, "no public data", ":")):
            level = 100 * np.mean([run["top1"] for run in runs])
            axes.axhline(level, color="0.45", linewidth=1, linestyle=style, label=name)
        axes.set(xlabel=label, xmargin=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Top-1 accuracy on held-out users, %", fontsize="medium")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    return figure


def spectra_figure(spectra: dict[str, Any]) -> Figure:
    """Return the spectra side by side."""
    figure = Figure(figsize=(10, 3.4), dpi=130, layout="constrained")
    for axes, (title, facts) in zip(figure.subplots(1, len(spectra)), spectra.items(), strict=True):
        draw_spectrum(axes, facts, title)
    return figure


def main() -> None:
    """Write public.png and spectra.png."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("public", "sst2", "scratch", "pretrained", "out"):
        parser.add_argument(name, type=Path)
    folders = vars(parser.parse_args())
    out = folders.pop("out")
    found = {
        name: json.loads((path / "results.json").read_bytes()) for name, path in folders.items()
    }
    public_figure(found.pop("public")).savefig(out / "public.png")
    titles = ("DistilRoBERTa on SST-2", "LSTM from scratch", "LSTM after public rounds")
    spectra = (seeds[0]["spectrum"] for seeds in found.values())
    spectra_figure(dict(zip(titles, spectra, strict=True))).savefig(out / "spectra.png")


if __name__ == "__main__":
    main()
