"""`load` and `statement`, which read what a run has released and write nothing."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fedpriv.accounting.ledger import Ledger
from fedpriv.api.run import Run, stored_run
from fedpriv.errors import InputError, require_number
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.statements.ledger_statement import ledger_statement
from fedpriv.reports.statements.statement import Statement, make_statement
from fedpriv.runs.store.folder import RunFolder
from fedpriv.sweeps import INDEX_FILE

if TYPE_CHECKING:
    from fedpriv.training.task import Task


def load(path: str | os.PathLike[str], task: "Task | str | None" = None) -> Run:
    """Return the run in a folder, finished or not. It needs none of the training data.

    No code that the folder names is imported, so the run of your own Task has its `model` only if
    you give that `task` again.
    """
    return stored_run(_read(Path(path)), task)


def statement(source: Ledger | str | os.PathLike[str], *, delta: float | None = None) -> Statement:
    """Return the privacy statement of a run folder, or of a ledger such as a Flower strategy's.

    A ledger stores no δ unless it has a cap, so give the `delta` at which to state its ε.
    """
    if delta is not None:
        require_number("delta", delta, most=1)
    if not isinstance(source, Ledger | str | os.PathLike):
        raise InputError("Give a run folder, a ledger's file or a Ledger; a Run has statement().")
    if isinstance(source, Ledger):
        return ledger_statement(source, delta)
    path = Path(source).expanduser()
    if path.is_file():
        return ledger_statement(Ledger(path), delta, path.absolute())
    run = _read(path)
    if delta is not None:
        raise InputError(
            f"A run has its own δ; leave out `delta`, or give its ledger, {run.folder.ledger}."
        )
    return make_statement(run)


def _read(path: Path) -> StoredRun:
    path = path.expanduser().absolute()
    if (path / INDEX_FILE).is_file():
        raise InputError(f"{path} is a comparison; give one of the folders in {path / 'runs'}.")
    return StoredRun.read(RunFolder(path))
