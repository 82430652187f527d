"""Flags and output that several commands share."""

import inspect
import shlex
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
import typer

from fedpriv.errors import printable
from fedpriv.privacy.registry import MECHANISMS
from fedpriv.runs.config.functions import AcceptsFunction
from fedpriv.runs.config.settings import FIELDS, GROUP_OF, PRETRAINING_ONLY, TRANSIENT
from fedpriv.runs.store.documents import to_json
from fedpriv.runs.tasks.registry import presets

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
MetricName = Annotated[
    str | None,
    typer.Option(help="The score to compare by, such as perplexity. Default: the accuracy."),
]
Reach = Annotated[
    float | None,
    typer.Option(
        help="Report the rounds, computation and ε that this score takes, such as 0.1 for 10%. "
        "Default: a score that every variant reaches."
    ),
]
Command = Callable[..., None]
_MOST_DIGITS = 30


def answer(json: bool, facts: Mapping[str, Any], text: str) -> None:
    """Print a command's result, for a program or for a person."""
    print(to_json(facts) if json else printable(text))


def whole_number(text: str | int) -> int:
    """Read a flag's whole number, also when it is written as 1e10 or 2.5e6."""
    try:
        number = Decimal(text)
        if number.adjusted() < _MOST_DIGITS and number == number.to_integral_value():
            return int(number)
    except (ArithmeticError, ValueError):
        pass
    raise typer.BadParameter(f"{text!r} is not a whole number of at most {_MOST_DIGITS} digits.")


@contextmanager
def resumable(index: Path, *command: str) -> Iterator[None]:
    """Keep standard output clean, and after Ctrl-C say how to continue the folder of `index`."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt:
        if index.exists():
            flags = [*_transient_flags(), "--resume", "--out", str(index.parent)]
            again = shlex.join(["fedpriv", *command, *flags])
            print(f"\nInterrupted. Continue with: {printable(again)}", file=sys.stderr)
        raise


def _transient_flags() -> Iterator[str]:
    """Yield the given flags that no folder stores, such as --workers."""
    for name, value in click.get_current_context().params.items():
        if name in TRANSIENT - {"out", "resume"} and value is not None and value is not False:
            yield "--" + name.replace("_", "-") + ("" if value is True else f"={value}")


def setting_flags(
    names: Collection[str] = frozenset(FIELDS), *, pretraining: bool = False
) -> Callable[[Command], Command]:
    """Give a command that takes **settings a flag for each setting; one not given is None."""
    offered = set(names) if pretraining else set(names) - PRETRAINING_ONLY

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        flags = [_flag(name) for name in FIELDS if name in offered]
        command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in own + flags}
        return command

    return decorate


def choices_of(name: str) -> list[str]:
    """Return the values that a setting may have, or none if it is no choice."""
    if name == "mechanism":
        return list(MECHANISMS)
    if name == "preset":
        return list(presets())
    for marker in FIELDS[name].metadata:
        if isinstance(marker, AcceptsFunction):
            return marker.choices
    kind = _plain_type(name)
    return list(get_args(kind)) if get_origin(kind) is Literal else []


def _plain_type(name: str) -> Any:
    """Return a setting's type without None and without its limits."""
    kind: Any = FIELDS[name].annotation
    while get_origin(kind) in (Union, types.UnionType, Annotated):
        kind = get_args(kind)[0]
    return kind


def _flag(name: str) -> inspect.Parameter:
    field = FIELDS[name]
    kind = _plain_type(name)
    metavar = {int: "N", float: "X", list[str]: "PATH", str: "TEXT"}.get(kind)
    if name == "schedule":
        kind, metavar = list[str], "CHANGE"
    if kind == list[float]:
        kind, metavar = str, "X[,X,X]"
    text = field.description or ""
    if choices := choices_of(name):  # the settings check the choice, in the same words as for TOML
        kind, metavar, text = str, "NAME", f"{' | '.join(choices)}. {text}"
    flag, heading = name.replace("_", "-"), GROUP_OF[name].heading
    spelling, panel = f"--{flag}", heading
    if field.default is True:
        # In its group's box, the second spelling's column would cut off long flags at 80 columns.
        spelling, panel = f"--{flag}/--no-{flag}", f"{heading}, on by default"
    option = typer.Option(
        spelling,
        help=text,
        metavar=metavar,
        rich_help_panel=panel,
        show_default=False,
        parser=whole_number if kind is int else None,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )
