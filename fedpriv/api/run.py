"""A run as a Python caller sees it, whether it has just finished or is read from its folder."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.ledger import Ledger
from fedpriv.api.temporary import temporary_folder
from fedpriv.errors import InputError, require_count, shown
from fedpriv.reports.notebook import run_html
from fedpriv.reports.report import Report
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.reports.statements.statement import Statement, make_statement
from fedpriv.runs.export.folder import export_model
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.family import StoredModel
from fedpriv.runs.tasks.own_task import trained_model
from fedpriv.runs.tasks.registry import family_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import nn

    from fedpriv.runs.output import summary as finished
    from fedpriv.training.task import Task


class Run:
    """A run, from `simulate`, `compare` or `load`.

    Attributes:
        epsilon: The ε of everything in `ledger`, at `delta`; infinite without noise. It holds
            only as far as `notes` and `statement()` say.
        metrics: The last evaluation.
        history: A dictionary for each round.
        summary: What `fedpriv simulate --json` prints. An unfinished run has only some of it.
        notes: What a reader of ε must also know.
        out: The run folder, or None.
    """

    def __init__(
        self,
        *,
        summary: dict[str, Any],
        history: list[dict[str, Any]],
        ledger: Ledger,
        out: Path | None,
        find_folder: Callable[[], RunFolder],
        task: "Task | str | None" = None,
    ) -> None:
        self.epsilon: float = summary["epsilon"]
        self.delta: float = summary["delta"]
        self.accountant: str = summary["accountant"]
        self.metrics: dict[str, float] = summary["metrics"]
        self.notes: list[str] = summary["notes"]
        self.summary, self.history, self.ledger, self.out = summary, history, ledger, out
        self._find_folder, self._task = find_folder, task

    @cached_property
    def model(self) -> "nn.Module":
        """The trained model, in eval mode. Of an unfinished run, it is the one last evaluated."""
        if self._task is not None:
            return trained_model(self._task, self._folder)
        return self._stored_model.network

    def predict(self, text: str | os.PathLike[str], top: int = 5) -> list[tuple[str, float]]:
        """Return the likeliest words, characters or classes, each with its probability.

        `text` is what has been typed so far, or for an image classifier the path of an image.
        """
        require_count("top", top)
        if not isinstance(text, str | os.PathLike):
            raise InputError(
                f"`text` is {shown(text)}; give text or a path. For tensors, call run.model."
            )
        return self._stored_model.suggest(os.fspath(text), top)

    def statement(self) -> Statement:
        """Return the privacy statement, with the keys of `fedpriv statement --json` as fields."""
        return make_statement(StoredRun.read(self._folder))

    def plot(self) -> "Figure":
        """Return a matplotlib figure of the main score and of ε, round by round."""
        from fedpriv.reports.charts.figures import overview  # matplotlib is slow to load
        from fedpriv.reports.charts.panels import panels_of

        name = "this run" if self.out is None else self.out.name
        series = Series(variant=name, runs={0: StoredRun.read(self._folder)})
        panels = panels_of(Report(title=name, series=[series]))
        return overview([panel for panel in panels if panel.name.endswith("-rounds")])

    def export(self, out: str | os.PathLike[str], *, measure: bool = True) -> Path:
        """Write the model and a description of its privacy into a new folder, and return that.

        With `measure`, each ONNX file is scored on the run's test data, if they can be read again.
        """
        path = Path(out).expanduser().absolute()
        export_model(self._folder, path, measure=measure)
        return path

    @cached_property
    def _folder(self) -> RunFolder:
        return self._find_folder()

    @cached_property
    def _stored_model(self) -> StoredModel:
        return family_of(self._folder.read_manifest()).load_model(self._folder)

    def __repr__(self) -> str:
        return (
            f"Run(epsilon={self.epsilon}, delta={self.delta:g}, metrics={self.metrics}, "
            f"caveats={self.summary['caveats']})"
        )

    def _repr_html_(self) -> str:
        return run_html(Guarantee(self.epsilon, self.delta, self.accountant), self.summary)


def finished_run(result: "finished.Run") -> Run:
    """Return a run that this process has just trained."""
    run = Run(
        summary=result.summary,
        history=result.history,
        ledger=result.ledger,
        out=result.out,
        find_folder=(
            partial(_temporary_copy, result.save)
            if result.out is None
            else partial(RunFolder, result.out)
        ),
    )
    run.model = result.model
    return run


def stored_run(stored: StoredRun, task: "Task | str | None", *, is_temporary: bool = False) -> Run:
    """Return a run that is read from its folder. Its guarantee comes from its ledger."""
    if task is not None and not stored.manifest.uses("task"):
        raise InputError(f"{stored.folder.path} trained {stored.family.title}; leave out `task`.")
    out = None if is_temporary else stored.folder.path
    summary = stored.summary | {
        **stored.identity.facts(),
        "algorithm": stored.settings.training.algorithm,
        "users": stored.constants.users,
        "users_per_round": stored.constants.users_per_round,
        "rounds": stored.rounds,
        **stored.privacy,
        "metrics": stored.scores,
        "notes": stored.notes,
        "out": None if out is None else str(out),
    }
    return Run(
        summary=summary,
        history=stored.history,
        ledger=stored.ledger,
        out=out,
        find_folder=partial(RunFolder, stored.folder.path),
        task=task,
    )


def _temporary_copy(save: Callable[[RunFolder], None]) -> RunFolder:
    save(folder := RunFolder(temporary_folder()))
    return folder
