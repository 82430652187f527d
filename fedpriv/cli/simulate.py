"""`fedpriv simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from fedpriv.cli.options import Json, resumable, setting_flags
from fedpriv.errors import InputError, printable
from fedpriv.runs import simulation
from fedpriv.runs.config.layers import gather
from fedpriv.runs.store.documents import to_json
from fedpriv.runs.store.folder import RunFolder, new_folder_name

if TYPE_CHECKING:
    from fedpriv.runs.output.summary import Run


@setting_flags()
def simulate(
    config: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Train a next-word model, or your own, in a simulated federation, with user-level privacy.

    Flags override CONFIG, a TOML file of settings, which overrides the preset.
    """
    given = given_settings(config, flags)
    with resumable(RunFolder(given["out"]).manifest, "simulate"):
        run = simulation.simulate(**given)
    print_run(run, json)


def given_settings(config: Path | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the user gave, with a run folder."""
    given = gather(config, flags)
    if given.get("resume") and "out" not in given:
        raise InputError("`resume` needs the run's folder as `out`.")
    return {"out": new_folder_name()} | given


def print_run(run: "Run", json: bool, **more: Any) -> None:
    """Print a finished run's summary."""
    if json:
        print(to_json(run.summary | more))
        return
    from fedpriv.runs.output.closing import closing_summary

    print(printable(closing_summary(run)))
