"""The self-contained HTML page."""

import base64

from fedpriv.reports.charts.figures import render
from fedpriv.reports.charts.panels import panels_of
from fedpriv.reports.findings.conclusion import conclusion, describe_intervals
from fedpriv.reports.findings.differences import differences_table
from fedpriv.reports.findings.reach import reach_heading, reach_table
from fedpriv.reports.markup import fill
from fedpriv.reports.report import Report
from fedpriv.reports.results import (
    overall_notes,
    projection_notes,
    results_caption,
    results_table,
    run_notes,
    settings_tables,
)
from fedpriv.reports.statements import overview
from fedpriv.reports.statements.statement import make_statement
from fedpriv.reports.statements.statement_text import statement_sections

GENERATOR = '<meta name="generator" content="fedpriv">'


def html_page(report: Report) -> bytes:
    """Return a page that loads nothing and runs nothing. The template escapes all text."""
    series = report.series
    images = [
        (panel.title, base64.b64encode(render([panel], ["svg"])["svg"]).decode())
        for panel in panels_of(report)
    ]
    differing, shared = settings_tables(series)
    first, *others = statements = [make_statement(one.costliest) for one in series]
    page = fill(
        "report.html",
        report=report,
        conclusion=conclusion(report),
        overall_notes=overall_notes(report),
        results=results_table(report),
        results_caption=results_caption(report),
        projections=projection_notes(series),
        reach_heading=reach_heading(report),
        reach=reach_table(report),
        differences=differences_table(report),
        intervals=describe_intervals(report),
        images=images,
        run_notes=run_notes(series),
        summary="" if others else first.summary,
        guarantees=overview.guarantee_table(series, statements),
        conditions=overview.common_sections(statements) if others else statement_sections(first),
        facts=overview.facts_table(series, statements),
        identities=overview.identity_table(series),
        differing=differing,
        shared=shared,
    )
    return page.encode(errors="replace")
