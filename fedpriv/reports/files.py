"""The files in which a comparison's results are handed over."""

from pathlib import Path

from fedpriv.durable import replace_file
from fedpriv.reports.figures import render
from fedpriv.reports.page import Report, html_page
from fedpriv.reports.panels import Charts
from fedpriv.reports.tables import curves_csv, word_pairs_csv

PAGE_FILE = "report.html"
_IMAGE_FORMATS = ("png", "svg", "pdf")


def write_report_files(folder: Path, report: Report) -> None:
    """Write the tables, the figures and the page."""
    replace_file(folder / "curves.csv", curves_csv(report.series))
    if report.word_pairs:
        replace_file(folder / "word-pairs.csv", word_pairs_csv(report.word_pairs))
    charts = Charts(report.series, report.word_pairs)
    panels = charts.panels()
    figures = {f"figures/{panel.name}": [panel] for panel in panels}
    if panels:
        (folder / "figures").mkdir(exist_ok=True)
        figures["curves"] = charts.main_panels()
    for name, shown in figures.items():
        for kind, image in render(charts, shown, _IMAGE_FORMATS).items():
            replace_file(folder / f"{name}.{kind}", image)
    replace_file(folder / PAGE_FILE, html_page(report))
