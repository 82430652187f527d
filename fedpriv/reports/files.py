"""The files in which a comparison's results are handed over."""

from pathlib import Path

from fedpriv.durable import replace_file
from fedpriv.reports.charts.figures import render
from fedpriv.reports.charts.panels import main_panels, panels_of
from fedpriv.reports.csv_files import curves_csv, differences_csv, reach_csv, word_pairs_csv
from fedpriv.reports.page import html_page
from fedpriv.reports.report import Report

PAGE_FILE = "report.html"
_IMAGE_FORMATS = ("png", "svg", "pdf")


def write_report_files(folder: Path, report: Report) -> None:
    """Write the tables, the figures and the page."""
    replace_file(folder / "curves.csv", curves_csv(report.series))
    replace_file(folder / "differences.csv", differences_csv(report))
    replace_file(folder / "reach.csv", reach_csv(report))
    if report.word_pairs:
        replace_file(folder / "word-pairs.csv", word_pairs_csv(report.word_pairs))
    figures = {f"figures/{panel.name}": [panel] for panel in panels_of(report)}
    if figures:
        (folder / "figures").mkdir(exist_ok=True)
        figures["curves"] = main_panels(report)
    for name, shown in figures.items():
        for kind, image in render(shown, _IMAGE_FORMATS).items():
            replace_file(folder / f"{name}.{kind}", image)
    replace_file(folder / PAGE_FILE, html_page(report))
