"""The `fedpriv` command, and how its failures reach the user."""

import errno
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import click
import typer

from fedpriv.cli import analyze, deploy
from fedpriv.cli.audit import audit
from fedpriv.cli.compare import compare
from fedpriv.cli.data import data
from fedpriv.cli.export import export
from fedpriv.cli.forecast import forecast
from fedpriv.cli.plan import plan
from fedpriv.cli.predict import predict
from fedpriv.cli.pretrain import pretrain
from fedpriv.cli.report import report
from fedpriv.cli.simulate import simulate
from fedpriv.cli.statement import statement
from fedpriv.errors import InputError, InputWarning, printable
from fedpriv.versions import is_light_install, package_version

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)
_TRAINING = (simulate, pretrain, compare, plan, forecast)
for command in (*_TRAINING, report, statement, audit, data, predict, export):
    app.command()(command)
app.add_typer(analyze.app, name="analyze")
app.add_typer(deploy.app, name="deploy")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fedpriv {package_version()}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Federated learning with user-level differential privacy."""


def main() -> NoReturn:
    """Exit with 2 for bad input, 130 for Ctrl-C and 1 for any other failure."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # ε on a terminal without UTF-8
    try:
        with _plain_warnings():
            sys.exit(app(prog_name="fedpriv", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError:
        sys.exit(2)
    except click.UsageError as error:
        name = error.ctx.command_path if error.ctx else "fedpriv"
        _fail(f"{error.format_message()} See '{name} --help'.", 2)
    except InputError as error:
        _fail(_with_flags(str(error)), 2)
    except Exception as error:
        if os.environ.get("FEDPRIV_TRACEBACK"):
            raise
        if isinstance(error, ModuleNotFoundError) and is_light_install():
            _fail(
                f"This needs {error.name}, which fedpriv-device lacks. Install fedpriv instead.",
                2,
            )
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail("The disk is full. Free some space; a run then continues with --resume.", 1)
        _fail(f"{type(error).__name__}: {error} (FEDPRIV_TRACEBACK=1 shows where)", 1)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show each of fedpriv's own warnings once, as a line without its place in the source."""
    shown: set[str] = set()
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, InputWarning):
            show_other(message, category, *place, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            print(f"Warning: {printable(_with_flags(str(message)))}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield


def _with_flags(message: str) -> str:
    """Spell the setting names that a message has in backticks as flags."""
    return re.sub(r"`([a-z_]+)`", lambda name: "--" + name[1].replace("_", "-"), message)


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
