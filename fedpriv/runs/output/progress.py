"""What a person sees while a run trains, on standard error."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fedpriv.accounting.accountants import Guarantee, format_epsilon
from fedpriv.errors import printable
from fedpriv.runs.tasks.registry import metric_named

_ROWS_A_LINE = 1_000_000


def format_scores(scores: Mapping[str, Any], most: int | None = None) -> str:
    """Return the model's scores as a phrase, with fractions as percentages."""
    phrases = []
    for name, value in scores.items():
        metric = metric_named(name, scores)
        if value is not None and not metric.is_baseline:
            number = f"{value:.1%}" if metric.is_fraction else f"{value:.4g}"
            phrases.append(f"{metric.label} {number}")
    return ", ".join(phrases[:most])


class Display:
    """A progress bar on a terminal, and plain lines anywhere else.

    The time left depends on the cohorts, so it is shown on a terminal only and never logged.
    """

    def __init__(self, quiet: bool) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
        )
        if self._console.is_jupyter:  # where rich needs widgets, and without them warns endlessly
            self._live = not quiet and find_spec("ipywidgets") is not None
        else:
            self._live = not quiet and self._console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[figures]}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=300,  # seconds, of which one step may take many
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None, figures="")
        self._rows, self._rounds, self._scores = 0, 0, ""
        self.heading = ""  # names one of many runs, which then show only their rounds

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def say(self, text: str) -> None:
        """Print a line about a run, unless it is one of many."""
        if not self.heading:
            self.announce(text)

    def announce(self, text: str) -> None:
        """Print a line that stays."""
        self._console.print(printable(text), soft_wrap=True)

    def stage(self, text: str) -> None:
        """Name what is happening before the rounds begin."""
        self._bar.update(self._task, description=f"{self.heading}  {text}".strip(), figures="")

    def rows_read(self, rows: int) -> None:
        """Show how far the preparation of the data has come."""
        self._bar.update(self._task, figures=f"{rows:,} rows")
        if not self._live and rows // _ROWS_A_LINE > self._rows // _ROWS_A_LINE:
            self.say(f"Read {rows // _ROWS_A_LINE} million rows")
        self._rows = rows

    def counted(self, unit: str) -> Callable[[int, int], None]:
        """Return a function that shows how many of how many are done."""

        def show(done: int, total: int) -> None:
            label = f"{unit} {done}/{total}"
            self._bar.update(self._task, completed=done, total=total, description=label)
            if not self._live and done % max(total // 5, 1) == 0:
                self.say(label)

        return show

    def advancing(self, unit: str, done: int, total: int) -> Callable[[int], None]:
        """Return a function that shows each of a long job's slow steps, and the time left."""
        self._bar.reset(self._task, total=total, completed=done, description=unit)

        def show(done: int) -> None:
            self._bar.update(self._task, completed=done, figures=f"{done:,}/{total:,}")
            if not self._live:
                self.say(f"{unit} {done:,}/{total:,}")

        return show

    def begin(self, done: int, rounds: int) -> None:
        """Switch to counting rounds."""
        self._rounds, self._scores = rounds, ""
        self._bar.reset(self._task, total=rounds, completed=done)

    def round_done(
        self, number: int, spent: Guarantee | None, scores: Mapping[str, float], remark: str = ""
    ) -> None:
        """Show a released round, or a public one, which has spent nothing."""
        self._scores = format_scores(scores, most=1) or self._scores
        kind, cost = (
            ("Round", f"ε {format_epsilon(spent.epsilon)}  ") if spent else ("Public round", "")
        )
        label = f"{self.heading}  {kind} {number}/{self._rounds}".strip()
        figures = cost + self._scores
        self._bar.update(self._task, completed=number, description=label, figures=figures)
        if remark or (not self._live and (scores or number % max(self._rounds // 10, 1) == 0)):
            parts = (label, spent, remark, format_scores(scores))
            self.announce("  ".join(map(str, filter(None, parts))))
