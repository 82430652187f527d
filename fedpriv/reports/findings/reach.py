"""The rounds, the computation and the ε that each variant needs to reach a given score."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import numpy as np

from fedpriv.labelled_lines import Table
from fedpriv.reports.report import Report
from fedpriv.reports.series import Series, epsilon_cell


@dataclass(frozen=True, kw_only=True)
class Crossing:
    """Where the mean curve of a series first reaches the score."""

    series: Series
    rounds: int
    computation: float  # in the family's `work_unit`
    epsilon: float  # that a run had spent by then
    is_bound: bool  # the first evaluation was there already, so it may have taken less

    @property
    def epsilon_text(self) -> str:
        """That ε with what qualifies it."""
        return epsilon_cell(self.series.costliest.privacy | {"epsilon": self.epsilon})


def score_to_reach(report: Report) -> float | None:
    """Return the reader's choice, or a round score that every variant reaches in a private run."""
    if report.view.reach is not None or not report.score:
        return report.view.reach
    sign = 1 if report.metric.higher_is_better else -1
    best: dict[str, float] = {}
    for one in [one for one in report.series if one.is_private] or report.series:
        if math.isfinite(final := sign * one.final(report.score).value):
            best[one.variant] = max(final, best.get(one.variant, -math.inf))
    if not best:
        return None
    two_digits = Context(2, ROUND_FLOOR if sign > 0 else ROUND_CEILING)
    return float(two_digits.create_decimal(sign * min(best.values())))


def crossing(report: Report, series: Series, goal: float) -> Crossing | None:
    """Return where a series reaches the goal, interpolating between its evaluations."""
    rounds, values = series.curves(report.score)
    margins = (values.mean(axis=0) - goal) * (1 if report.metric.higher_is_better else -1)
    if not (margins >= 0).any():
        return None
    first = int(np.argmax(margins >= 0))
    around = slice(max(first - 1, 0), first + 1)
    number = math.ceil(round(np.interp(0, margins[around], rounds[around]), 6))
    run = series.first
    return Crossing(
        series=series,
        rounds=number,
        computation=run.public_work + number * run.work_per_round,
        epsilon=max(one.epsilon_after(number) for one in series.runs.values()),
        is_bound=first == 0 and number > 1,
    )


def private_crossings(report: Report) -> dict[str, list[Crossing]]:
    """Return, for each variant with private runs, the crossings of those that get there."""
    if (goal := score_to_reach(report)) is None:
        return {}
    found: dict[str, list[Crossing]] = {}
    for one in (one for one in report.series if one.is_private):
        found.setdefault(one.variant, []).extend(filter(None, [crossing(report, one, goal)]))
    return found


def reach_rows(report: Report) -> list[dict[str, Any]]:
    """Return the rows of reach.csv, one for each series. What was never reached is None."""
    if (goal := score_to_reach(report)) is None:
        return []
    rows = []
    for one in report.series:
        found = crossing(report, one, goal)
        row = {"variant": one.variant, "target_epsilon": one.first.target_epsilon}
        needs = {name: getattr(found, name, None) for name in ("rounds", "computation", "epsilon")}
        rows.append({**row, "level": one.level, "metric": report.score, "score": goal, **needs})
    return rows


def reach_table(report: Report) -> Table:
    """Return what each series needed."""
    goal, rows = score_to_reach(report), []
    for one in report.series if goal is not None else ():
        if (found := crossing(report, one, goal or 0.0)) is None:
            rows.append([one.label, "not reached", "", ""])
            continue
        rounds = f"{'at most ' if found.is_bound else ''}{found.rounds:,}"
        rows.append([one.label, rounds, format_amount(found.computation), found.epsilon_text])
    return Table(["Run", "Rounds", report.series[0].first.family.work_unit, "ε by then"], rows)


def reach_heading(report: Report) -> str:
    """Return a phrase such as "To reach 9.5% top-1"."""
    goal, metric = score_to_reach(report) or 0.0, report.metric
    if metric.is_fraction:
        return f"To reach {100 * goal:g}% {metric.label}"
    return f"To reach {metric.label} {goal:g}"


def format_amount(amount: float) -> str:
    """Return a large number to three digits, such as "7.15 million"."""
    rounded = float(f"{amount:.3g}")
    for size, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if rounded >= size:
            return f"{rounded / size:g} {word}"
    return f"{rounded:,g}"
