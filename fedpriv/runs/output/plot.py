"""The picture of a run: its scores and its ε, round by round."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedpriv.accounting.accountants import format_delta, format_epsilon
from fedpriv.privacy.registry import mechanism_named
from fedpriv.privacy.release import ZERO_OUT
from fedpriv.runs.store.records import PUBLIC_LOSS, RESERVED
from fedpriv.runs.tasks.registry import metric_named


def plot_run(history: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]) -> bytes:
    """Return a PNG with the scores on the left and ε on the right."""
    figure = Figure(figsize=(10, 4), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    _plot_scores(left, history)
    private = [line for line in history if line["epsilon"] is not None]
    right.plot([line["round"] for line in private], [line["epsilon"] for line in private], "C3")
    top = 1.05 * max((line["epsilon"] for line in private), default=0) or 1
    right.set(
        title="Privacy spent", ylabel=f"ε at δ = {format_delta(summary['delta'])}", ylim=(0, top)
    )
    if not private:
        _caption(right, "No noise: ε = ∞")
    elif len(private) < len(history):
        right.axvspan(private[-1]["round"], 2 * summary["rounds"], color="C3", alpha=0.15)
        right.set_title(f"Privacy spent: ε = ∞ from round {private[-1]['round'] + 1}")
    if not summary["private"]:
        right.set_title(f"{right.get_title()} (not private)")
    elif summary["neighbours"] == ZERO_OUT:
        right.set_title("Privacy spent, for zeroing a user's updates")
    elif "partition" in summary["caveats"]:
        right.set_title("Privacy spent, for a made-up user")
    name = {"fedavg": "DP-FedAvg", "fedsgd": "DP-FedSGD"}[summary["algorithm"]]
    mechanism = mechanism_named(summary["mechanism"])
    if not mechanism.independent_rounds:  # which is what those two names stand for
        name = mechanism.title
    varies = len({line.get("noise_multiplier") for line in history}) > 1
    figure.suptitle(
        f"{name}: {summary['users_per_round']:,g} of {summary['users']:,} users a round, "
        f"{'last ' if varies else ''}noise multiplier {summary['noise_multiplier']:g}"
        f"{' (seeded)' if summary['seeded'] else ''}"
        f"{_projection(summary['projection'])}"
    )
    return _render(figure, summary["rounds"])


def _projection(projection: Mapping[str, Any] | None) -> str:
    if projection is None:
        return ""
    return (
        f"\nA projection for {projection['users_per_round']:,.0f} of {projection['users']:,} users "
        f"a round, at a projected ε of {format_epsilon(projection['projected_epsilon'])}"
    )


def plot_pretraining(history: Sequence[Mapping[str, Any]]) -> bytes:
    """Return a PNG with the scores, and beside them any loss that was watched for a plateau."""
    checks = {line["round"]: line[PUBLIC_LOSS] for line in history if line.get(PUBLIC_LOSS)}
    figure = Figure(figsize=(10 if checks else 6, 4), dpi=130, layout="constrained")
    panels = figure.subplots(1, 2 if checks else 1, sharex=True, squeeze=False)[0]
    _plot_scores(panels[0], [{n: v for n, v in x.items() if n != PUBLIC_LOSS} for x in history])
    if checks:
        panels[1].plot(list(checks), list(checks.values()), "C3.-")
        panels[1].set(title="Loss on public validation users")
    figure.suptitle("Pretraining on public data")
    return _render(figure, len(history))


def _render(figure: Figure, rounds: int) -> bytes:
    for axes in figure.axes:
        axes.set(xlabel="Round", xlim=(0, 1.02 * max(rounds, 1)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def _plot_scores(axes: Axes, history: Sequence[Mapping[str, Any]]) -> None:
    names = dict.fromkeys(name for line in history for name in line if name not in RESERVED)
    metrics = {name: metric_named(name, names) for name in names}
    baselines = [name for name in metrics if metrics[name].is_baseline]
    axes.set(title="Evaluation")
    if baselines:  # then the accuracies are shown against them, and the other scores are left out
        accuracies = [n for n in metrics if metrics[n].is_fraction and n not in baselines]
        metrics = {name: metrics[name] for name in (*reversed(accuracies), *baselines)}
        axes.set(title="Accuracy on held-out users")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for name, metric in metrics.items():
        points = [(line["round"], line[name]) for line in history if line.get(name) is not None]
        style, label = "k:" if metric.is_baseline else ".-", metric.label.replace("$", r"\$")
        axes.plot([x for x, _ in points], [y for _, y in points], style, label=label)
    if not metrics:
        _caption(axes, "Nothing was evaluated")
        return
    is_wide = sum(len(metric.label) for metric in metrics.values()) > 40
    axes.legend(
        frameon=False,
        ncols=2 if is_wide else 4,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.15),
        columnspacing=1,
    )
    if baselines:
        axes.set_ylim(bottom=0)


def _caption(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
    axes.set_yticks([])
