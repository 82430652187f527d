"""`fedpriv report`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedpriv.cli.options import Json, MetricName, Reach, answer
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.store.folder import RunFolder

if TYPE_CHECKING:
    from fedpriv.reports.report import Report


def report(
    runs: Annotated[list[Path], Argument(help="Run folders, or one comparison's folder.")],
    out: Annotated[
        Path | None, Option(help="The page. Default: report.html, in the folder if there is one.")
    ] = None,
    metric: MetricName = None,
    reach: Reach = None,
    json: Json = False,
) -> None:
    """Write one self-contained HTML page for one or several runs."""
    from fedpriv.reports.page import GENERATOR, html_page
    from fedpriv.reports.report import View

    folders = list(dict.fromkeys(Path(os.path.normpath(run.absolute())) for run in runs))
    content = replace(_read(folders), view=View(metric=metric, reach=reach))
    page = (out or (folders[0] if len(folders) == 1 else Path())).absolute()
    if page.is_dir():
        page /= "report.html"
    try:
        if page.exists() and GENERATOR.encode() not in page.read_bytes()[:500]:
            raise InputError(f"{page} exists and is not a report. Choose another `out`.")
        page.parent.mkdir(parents=True, exist_ok=True)
        replace_file(page, html_page(content))
    except OSError as error:
        raise InputError(f"Cannot write {page}: {error.strerror}. Choose another `out`.") from None
    answer(json, {"out": str(page)}, f"Report: {page}")


def _read(folders: list[Path]) -> "Report":
    from fedpriv.reports.report import report_of_runs
    from fedpriv.sweeps.folder import SweepFolder

    sweeps = [sweep for sweep in map(SweepFolder, folders) if sweep.index.is_file()]
    if not sweeps:
        return report_of_runs(list(map(RunFolder, folders)))
    if len(folders) > 1:
        raise InputError(f"{sweeps[0].path} is a comparison; give it alone, or give its runs.")
    return sweeps[0].read_report()
