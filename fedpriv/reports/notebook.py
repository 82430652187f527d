"""How a run and a comparison show in a notebook. No ε stands without what qualifies it."""

from collections.abc import Mapping
from typing import Any

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.caveats import is_void, protected_unit
from fedpriv.labelled_lines import Table
from fedpriv.reports.findings.conclusion import conclusion
from fedpriv.reports.markup import fill
from fedpriv.reports.report import Report
from fedpriv.reports.results import (
    overall_notes,
    projection_notes,
    results_caption,
    results_table,
    run_notes,
)
from fedpriv.reports.series import format_score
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


def comparison_html(report: Report) -> str:
    """Return the conclusion and the table of results, with the notes on the whole and the runs."""
    series = report.series
    sections = {"Notes": [*projection_notes(series), *overall_notes(report), *run_notes(series)]}
    lead = " ".join([*conclusion(report), results_caption(report)]).strip()
    table = results_table(report)
    return fill("cell.html", title=report.title, lead=lead, table=table, sections=sections)
