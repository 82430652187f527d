"""`fedpriv forecast`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.cli.options import Json, resumable, setting_flags
from fedpriv.cli.plan import launch_command
from fedpriv.cli.simulate import given_settings, print_run
from fedpriv.errors import printable
from fedpriv.runs import simulation
from fedpriv.runs.config.settings import FIELDS
from fedpriv.runs.forecast import SIMULATED_COHORT, forecast_settings, launch_plan
from fedpriv.runs.store.folder import RunFolder

_NOT_OFFERED = {"projected_users", "projected_users_per_round", "noise_std", "resume", "schedule"}


@setting_flags(FIELDS.keys() - _NOT_OFFERED)
def forecast(
    config: Annotated[Path | None, Argument(help="A TOML file of the launch's settings.")] = None,
    option: Annotated[
        int | None, Option(help="The number of one of the options that 'fedpriv plan' lists.")
    ] = None,
    simulated_cohort: Annotated[
        int | None,
        Option(help=f"The users a round who really train. Default: up to {SIMULATED_COHORT}."),
    ] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Project a launch's accuracy, by training a small cohort at the launch's noise.

    --users, --epsilon and --option, or --mechanism, --users-per-round and --rounds, describe the
    launch. The small run is NOT PRIVATE, so give it --data that need no protection.
    """
    given = given_settings(config, flags)
    launch = launch_plan(given, option)
    small = forecast_settings(given, launch, simulated_cohort)
    with resumable(RunFolder(given["out"]).manifest, "simulate"):
        run = simulation.simulate(**small)
    print_run(run, json, launch=asdict(launch))
    if not json:
        command = launch_command(launch, given.get("epsilon"), small.get("preset"))
        print(printable(f"\nTo launch it, add any settings that you gave here to:\n  {command}"))
