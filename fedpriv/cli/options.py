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
from fedpriv.runs.config.settings import TRANSIENT, Settings
from fedpriv.runs.store.folder import to_json

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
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
            flags = [*_sitting_flags(), "--resume", "--out", str(index.parent)]
            again = shlex.join(["fedpriv", *command, *flags])
            print(f"\nInterrupted. Continue with: {printable(again)}", file=sys.stderr)
        raise


def _sitting_flags() -> Iterator[str]:
    """Yield the given flags that no folder stores, such as --workers."""
    for name, value in click.get_current_context().params.items():
        if name in TRANSIENT - {"out", "resume"} and value is not None and value is not False:
            yield "--" + name.replace("_", "-") + ("" if value is True else f"={value}")


def setting_flags(names: Collection[str] = Settings.model_fields) -> Callable[[Command], Command]:
    """Give a command that takes **settings a flag for each setting; one not given is None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        flags = [_flag(name) for name in Settings.model_fields if name in names]
        command.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in own + flags}
        return command

    return decorate


def _flag(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    kind: Any = field.annotation
    while get_origin(kind) in (Union, types.UnionType, Annotated):
        kind = get_args(kind)[0]
    metavar = {int: "N", float: "X", list[str]: "PATH", str: "TEXT"}.get(kind)
    if name == "schedule":
        kind, metavar = list[str], "CHANGE"
    text = field.description or ""
    if get_origin(kind) is Literal:  # the settings check the choice, in the same words as for TOML
        kind, metavar, text = str, "NAME", f"{' | '.join(get_args(kind))}. {text}"
    flag = name.replace("_", "-")
    spelling, panel = f"--{flag}", field.title
    if field.default is True:
        # In its group's box, the second spelling's column would cut off long flags at 80 columns.
        spelling, panel = f"--{flag}/--no-{flag}", f"{field.title}, on by default"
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
