"""A comparison's numbers as tables for people."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fedpriv.accounting.accountants import format_delta, format_epsilon, is_private
from fedpriv.accounting.caveats import zero_out_titles
from fedpriv.labelled_lines import Table
from fedpriv.privacy.release import ZERO_OUT
from fedpriv.reports.findings.conclusion import conclusion, describe_intervals
from fedpriv.reports.findings.intervals import Estimate
from fedpriv.reports.findings.reach import reach_heading, reach_table
from fedpriv.reports.report import Report
from fedpriv.reports.series import Series, epsilon_cell, format_score, trivial_guess
from fedpriv.reports.word_pairs import SCORE, WordPairSeries
from fedpriv.runs.config.settings import FIELDS
from fedpriv.runs.output.projected_epsilon import describe_projected_epsilon
from fedpriv.runs.tasks.family import Metric
from fedpriv.runs.tasks.registry import PERSONALIZATION


def results_table(report: Report, most_scores: int | None = None) -> Table:
    """Return each series' true ε, any projection beside it and its final scores, then baselines."""
    series, metrics, word_pairs = report.series, report.metrics, report.word_pairs
    scores = [name for name, metric in metrics.items() if not metric.is_baseline][:most_scores]
    scores += [name for name in metrics if name in PERSONALIZATION.keys() - scores]
    has_users = most_scores is None and any(one.first.per_user for one in series)
    projected = any(one.first.projection for one in series)
    rows = []
    for one in series:
        run = one.costliest
        row = [one.label, epsilon_cell(run.privacy)]
        if projected:
            row.append(
                format_epsilon(run.projection["projected_epsilon"]) if run.projection else ""
            )
        row += [_score_cell(one, name, metrics[name], name == scores[0]) for name in scores]
        if has_users:
            row.append(_per_user_cell(one))
        rows.append([*row, format_delta(run.guarantee.delta)])
    header = ["Run", "True ε", "Projected ε"] if projected else ["Run", "True ε"]
    header += [metrics[name].title for name in scores]
    if has_users:
        header.append("Users at the 10th, 50th, 90th percentile")
    header.append("True δ")
    if word_pairs and SCORE in scores:
        baselines = _baselines(series, word_pairs, metrics[SCORE])
        rows += [[cells.get(column, "") for column in header] for cells in baselines]
    return Table(header, rows)


def _baselines(
    series: Sequence[Series], word_pairs: Sequence[WordPairSeries], metric: Metric
) -> Iterator[dict[str, str]]:
    """Yield the cells of each word-pair table and of the most frequent word, by their column."""
    for one in word_pairs:
        yield {
            "Run": one.label,
            "True ε": epsilon_cell(one.costliest.privacy),
            metric.title: _format_estimate(one.sample.mean(), metric, with_interval=True),
            "True δ": format_delta(one.costliest.guarantee.delta),
        }
    if guess := trivial_guess(series):
        yield {"Run": guess[0].title, metric.title: format_score(*guess)}


def results_text(report: Report) -> str:
    """Return the conclusion, the tables of the main score, and the notes."""
    results = [results_table(report, most_scores=1).text(), results_caption(report)]
    parts = ["\n".join(conclusion(report)), "\n".join(filter(None, results))]
    if (reach := reach_table(report)).rows:
        parts.append(f"{reach_heading(report)}:\n{reach.text()}")
    notes = (*projection_notes(report.series), *overall_notes(report))
    parts.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(filter(None, parts))


def results_caption(report: Report) -> str:
    """Return what the table's brackets hold, or "" if it has none."""
    intervals = describe_intervals(report)
    return f"Scores are means. In brackets: {intervals}." if intervals else ""


def overall_notes(report: Report) -> list[str]:
    """Return what a reader must know about the runs together."""
    return [*relation_notes(report.series), *report.notes]


def _per_user_cell(series: Series) -> str:
    if (percentiles := series.percentiles()) is None:
        return ""
    return ", ".join(f"{percentiles[rank]:.1%}" for rank in (10, 50, 90))


def relation_notes(series: Sequence[Series]) -> list[str]:
    """Return what the table's "zero-out" means, if it has one."""
    relations = {one.costliest.privacy["neighbours"] for one in series if is_private(one.epsilon)}
    if ZERO_OUT not in relations:
        return []
    titles = zero_out_titles(charge for one in series for charge in one.costliest.ledger)
    note = (
        f"A zero-out ε, as {titles} gives, holds for replacing one user's updates by zeros. It "
        "does not hide that they took part."
    )
    if len(relations) > 1:
        note += (
            " The other runs' ε also holds for adding or removing a user, which is stronger, so "
            "equal ε is not equal protection here."
        )
    return [note]


def projection_notes(series: Sequence[Series]) -> list[str]:
    """Return what each projected ε supposes."""
    runs = ((one.label, one.costliest) for one in series)
    return [
        f"{label}: true {run.guarantee}; "
        f"not a guarantee: {describe_projected_epsilon(run.projection)}."
        for label, run in runs
        if run.projection
    ]


def run_notes(series: Sequence[Series]) -> list[str]:
    """Return each of the runs' disclosures once, naming the runs unless it is true of all."""
    holders: dict[str, dict[str, None]] = {}
    for one in series:
        for note in (note for run in one.runs.values() for note in run.notes):
            holders.setdefault(note, {})[one.label] = None
    return [
        note if len(labels) == len(series) else f"{note} ({'; '.join(labels)})"
        for note, labels in holders.items()
    ]


def settings_tables(series: Sequence[Series]) -> tuple[Table, Table]:
    """Return the settings in which the series differ, and those that they share."""
    values = [one.first.manifest.effective_settings for one in series]
    differing, shared = [], {}
    for name in FIELDS:
        used = [own[name] for own in values if name in own and name != "seed"]
        if any(value != used[0] for value in used):
            differing.append(name)
        elif used:
            shared[name] = format_value(used[0])
    rows = [
        [one.label, *(format_value(own.get(name)) for name in differing)]
        for one, own in zip(series, values, strict=True)
    ]
    return (
        Table(["Run", *differing], rows if differing else []),
        Table(["Setting", "Value"], [[name, text] for name, text in shared.items() if text]),
    )


def format_value(value: Any) -> str:
    """Return a setting's value as short text."""
    if isinstance(value, dict):
        return " ".join(f"{name}={format_value(item)}" for name, item in value.items())
    if isinstance(value, list):
        return "; ".join(map(format_value, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(value)


def _score_cell(series: Series, score: str, metric: Metric, with_interval: bool) -> str:
    if series.has_diverged:
        return "diverged"
    if score not in series.first.scores:
        return ""
    return _format_estimate(series.final(score), metric, with_interval)


def _format_estimate(final: Estimate, metric: Metric, with_interval: bool) -> str:
    show = partial(format_score, metric)
    if not (with_interval and final.has_interval):
        return show(final.value)
    return f"{show(final.value)} ({show(final.low)} to {show(final.high)})"
