"""`fedpriv statement`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedpriv.cli.options import Json, answer


def statement(
    run: Annotated[Path, Argument(help="A run folder, or a ledger's file.")],
    delta: Annotated[
        float | None,
        Option(help="For a ledger's file, the δ at which to state ε. Default: its cap's, or 1e-6."),
    ] = None,
    json: Json = False,
) -> None:
    """Print the privacy statement of RUN, from its ledger."""
    from fedpriv.api import loading
    from fedpriv.reports.statements.statement_text import statement_text

    made = loading.statement(run, delta=delta)
    answer(json, asdict(made), statement_text(made, f"Privacy statement of {run}"))
