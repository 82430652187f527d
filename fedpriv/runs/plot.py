"""The picture of a run: its scores and its ε, round by round."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedpriv.accounting.accountants import format_delta
from fedpriv.runs.folder import RESERVED


def plot_run(history: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]) -> bytes:
    """Return a PNG with the scores on the left and ε on the right."""
    figure = Figure(figsize=(10, 4), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    _plot_scores(left, history)
    private = [line for line in history if line["epsilon"] is not None]
    right.plot([line["round"] for line in private], [line["epsilon"] for line in private], "C3")
    right.set(
        title="Privacy spent", ylabel=f"ε at δ = {format_delta(summary['delta'])}", ylim=(0, None)
    )
    if not private:
        _caption(right, "No noise: ε = ∞")
    for axes in (left, right):
        axes.set(xlabel="Round", xlim=(0, 1.02 * max(summary["rounds"], 1)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    name = {"fedavg": "DP-FedAvg", "fedsgd": "DP-FedSGD"}[summary["algorithm"]]
    if summary["mechanism"] == "ftrl":
        name = "DP-FTRL"
    figure.suptitle(
        f"{name}: {summary['users_per_round']:,g} of {summary['users']:,} users a round, "
        f"noise multiplier {summary['noise_multiplier']:g}" + " (seeded)" * summary["seeded"]
    )
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def _plot_scores(axes: Axes, history: Sequence[Mapping[str, Any]]) -> None:
    names = list(dict.fromkeys(name for line in history for name in line))
    labels = {name: name.replace("$", r"\$") for name in names if name not in RESERVED}
    axes.set(title="Evaluation")
    if "baseline_top1" in labels:
        labels = {f"top{k}": f"top-{k}" for k in (5, 3, 1)} | {
            "baseline_top1": "most frequent word"
        }
        axes.set(title="Accuracy on held-out users")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for name, label in labels.items():
        points = [(line["round"], line[name]) for line in history if line.get(name) is not None]
        style = "k:" if name == "baseline_top1" else ".-"
        axes.plot([x for x, _ in points], [y for _, y in points], style, label=label)
    if not labels:
        _caption(axes, "Nothing was evaluated")
        return
    axes.legend(
        frameon=False, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.15), columnspacing=1
    )
    if "baseline_top1" in labels:
        axes.set_ylim(bottom=0)


def _caption(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
    axes.set_yticks([])
