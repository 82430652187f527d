"""How a run and a comparison show in a notebook. No ε stands without what qualifies it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.caveats import is_void, protected_unit
from fedpriv.reports.markup import fill
from fedpriv.reports.results import Table, projection_notes, results_table, run_notes
from fedpriv.reports.series import Series, format_score
from fedpriv.reports.word_pairs import WordPairSeries
from fedpriv.runs.tasks.registry import metric_named


def run_html(spent: Guarantee, summary: Mapping[str, Any]) -> str:
    """Return a run's guarantee, its scores and its notes."""
    caveats, scores = summary["caveats"], summary["metrics"]
    limit = (
        "but VOID: test users also trained" if is_void(caveats) else "subject to the notes below"
    )
    rows = [
        ["Privacy", f"{spent} for {protected_unit(caveats)}, {limit}"],
        [
            "Training",
            f"{summary['algorithm']}, {summary['rounds']:,} rounds, "
            f"{summary['users_per_round']:,g} of {summary['users']:,} users expected a round",
        ],
    ]
    for name, value in scores.items():
        metric = metric_named(name, scores)
        rows.append([metric.title, format_score(metric, value)])
    if per_user := summary.get("per_user"):
        spread = ", ".join(f"{per_user[name]:.1%}" for name in ("p10", "median", "p90"))
        rows.append(["Per user", f"{spread} at the 10th, 50th and 90th percentile"])
    if summary["out"] is not None:
        rows.append(["Saved in", summary["out"]])
    sections = {"Notes": summary["notes"]}
    return fill("cell.html", title="Run", lead="", table=Table([], rows), sections=sections)


def comparison_html(
    title: str, series: Sequence[Series], word_pairs: Sequence[WordPairSeries], notes: Sequence[str]
) -> str:
    """Return the table of results, with the notes on the whole and on the runs."""
    seeds = max(len(one.runs) for one in series)
    means = f"Scores are means over {seeds} runs, with the lowest and the highest in brackets."
    sections = {"Notes": [*projection_notes(series), *notes, *run_notes(series)]}
    lead = means if seeds > 1 else ""
    table = results_table(series, word_pairs)
    return fill("cell.html", title=title, lead=lead, table=table, sections=sections)
