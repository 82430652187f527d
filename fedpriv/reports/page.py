"""The self-contained HTML page."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedpriv.reports.figures import render
from fedpriv.reports.markup import fill
from fedpriv.reports.panels import Charts
from fedpriv.reports.results import (
    Table,
    projection_notes,
    relation_notes,
    results_table,
    run_notes,
    settings_tables,
)
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.reports.statement import make_statement
from fedpriv.reports.statement_text import statement_sections
from fedpriv.reports.word_pairs import WordPairSeries
from fedpriv.runs.store.folder import RunFolder

GENERATOR = '<meta name="generator" content="fedpriv">'


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a page shows."""

    title: str
    series: Sequence[Series]
    word_pairs: Sequence[WordPairSeries] = ()
    notes: Sequence[str] = ()  # on how to read the runs together
    tuning: Table = field(default_factory=lambda: Table([], []))


def report_of_runs(folders: Sequence[RunFolder]) -> Report:
    """Return the report of separate runs, each named by what sets its path apart."""
    common = os.path.commonpath([folder.path.parent for folder in folders])
    series = [
        Series(variant=str(folder.path.relative_to(common)), runs={0: StoredRun.read(folder)})
        for folder in folders
    ]
    if len(series) == 1:
        return Report(title=series[0].variant, series=series)
    alone = "Each ε is one run's alone. Runs on the same users cost more together."
    return Report(title=f"{len(series)} runs", series=series, notes=[alone])


def html_page(report: Report) -> bytes:
    """Return a page that loads nothing and runs nothing. The template escapes all text."""
    series, charts = report.series, Charts(report.series, report.word_pairs)
    images = [
        (panel.title, base64.b64encode(render(charts, [panel], ["svg"])["svg"]).decode())
        for panel in charts.panels()
    ]
    differing, shared = settings_tables(series)
    page = fill(
        "report.html",
        report=report,
        results=results_table(series, report.word_pairs),
        seeds=max(len(one.runs) for one in series),
        relations=relation_notes(series),
        projections=projection_notes(series),
        images=images,
        run_notes=run_notes(series),
        statements=_statements(series),
        differing=differing,
        shared=shared,
    )
    return page.encode(errors="replace")


def _statements(series: Sequence[Series]) -> list[tuple[str, str, dict[str, list[str]]]]:
    made = ((one.label, make_statement(one.costliest)) for one in series)
    return [(label, statement.summary, statement_sections(statement)) for label, statement in made]
