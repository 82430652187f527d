"""`fedpriv statement`."""

import textwrap
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from fedpriv.cli.options import Json, answer
from fedpriv.runs.store.folder import RunFolder


def statement(run: Annotated[Path, Argument(help="A run folder.")], json: Json = False) -> None:
    """Print the privacy statement of RUN, from its ledger."""
    from fedpriv.reports.runs import StoredRun
    from fedpriv.reports.statement import make_statement
    from fedpriv.reports.statement_text import statement_sections

    made = make_statement(StoredRun.read(RunFolder(run)))
    wrap = partial(textwrap.fill, width=88, break_on_hyphens=False)
    lines = [f"Privacy statement of {run}", "", wrap(made.summary)]
    for heading, items in statement_sections(made).items():
        lines += [
            "",
            heading,
            *(wrap(i, initial_indent="- ", subsequent_indent="  ") for i in items),
        ]
    answer(json, asdict(made), "\n".join(lines))
