"""`fedpriv deploy run` and `fedpriv deploy demo`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.cli.deploy_processes import ServerPath
from fedpriv.cli.options import Json, resumable, setting_flags
from fedpriv.cli.simulate import given_settings, print_run
from fedpriv.deploy.running import SIMULATION_ONLY, run_on_devices, scoring_data
from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.errors import InputError, printable, require_count
from fedpriv.runs.config.groups import ImageSettings
from fedpriv.runs.config.settings import FIELDS
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.defaults import complete
from fedpriv.training.hooks.spec import CLIENT_HOOKS

Config = Annotated[Path | None, Argument(help="A TOML file of settings, as for simulate.")]
_FLAGS = FIELDS.keys() - SIMULATION_ONLY - {"vocabulary_epsilon", "model", "lora_rank"}
_FLAGS -= {"partition", "partitions"}
_DEMO_ROUNDS, _DEMO_DEADLINE = 2, 60.0


@setting_flags(_FLAGS)
def run(
    folder: ServerPath,
    config: Config = None,
    deadline: Annotated[float, Option(help="Seconds that a round lasts.")] = 60.0,
    close_early: Annotated[
        bool, Option("--close-early", help="End a round once its whole cohort has answered.")
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """On the server: train on the enrolled devices, with the settings of simulate.

    --data are the server's own, and the model is scored on their held-out users, or on --test-data;
    for text the default is the Chit-Chat corpus. Here --seed sets only the first model, never the
    noise.
    """
    given = given_settings(config, flags)
    again = ["deploy", "run", str(folder), f"--deadline={deadline:g}"]
    if close_early:
        again.append("--close-early")
    with resumable(RunFolder(given["out"]).manifest, *again):
        finished = run_on_devices(ServerFolder(folder), given, deadline, close_early=close_early)
    scored_on = scoring_data(RunFolder(given["out"]).read_manifest())
    print_run(finished, json, scored_on=scored_on)
    if not json and finished.metrics:
        print(printable(f"- The scores are not the devices'. They are on {scored_on}."))


@setting_flags(_FLAGS - ImageSettings.names() - {"resume", "task", "network"})
def demo(
    config: Config = None,
    devices: Annotated[int, Option(help="How many, each with one Chit-Chat user's text.")] = 3,
    json: Json = False,
    **flags: Any,
) -> None:
    """Run a server, its proxy and some devices on loopback, train, and remove them again."""
    from fedpriv.deploy.demo import demo_deployment, updates_sent

    given = given_settings(config, flags)
    given = {"rounds": _DEMO_ROUNDS, "users_per_round": devices, **given}
    require_count("devices", devices)
    if given.get("preset") == "images":
        raise InputError(
            "The demo's devices hold text; for images, set up a deployment of your own."
        )
    if "init" not in given:
        complete(given)
    RunFolder(given["out"]).require_unused()
    hooks = {name: given[name] for name in CLIENT_HOOKS if name in given}
    with demo_deployment(devices, Display(bool(given.get("quiet"))).say, hooks) as (
        server,
        folders,
    ):
        finished = run_on_devices(server, given, _DEMO_DEADLINE, close_early=True)
        sent = updates_sent(folders)
    print_run(finished, json, devices=devices, nonprivate_updates_sent=sent)
    if not json:
        print(f"\nThe devices sent {sent} updates (an exact count, and so not private).")
        print("A real run needs hundreds of devices.")
