"""`fedpriv deploy run` and `fedpriv deploy demo`."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.cli.deploy_processes import ServerPath
from fedpriv.cli.options import Json, answer, resumable, setting_flags
from fedpriv.cli.simulate import given_settings, print_run
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.server.running import SIMULATION_ONLY, run_on_devices, scoring_data
from fedpriv.errors import InputError, printable, require_count
from fedpriv.runs.config.groups import ImageSettings
from fedpriv.runs.config.settings import FIELDS, NOISE_SETTINGS
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.defaults import complete
from fedpriv.training.hooks.spec import CLIENT_HOOKS

Config = Annotated[Path | None, Argument(help="A TOML file of settings, as for simulate.")]
_FLAGS = FIELDS.keys() - SIMULATION_ONLY - {"vocabulary_epsilon", "model", "lora_rank"}
_FLAGS -= {"partition", "partitions"}
_DEMO_ROUNDS, _DEMO_DEADLINE = 2, 60.0
_BROWSER_ROUNDS, _BROWSER_DEADLINE = 100_000, 10.0
_DEMO_TRAINING_SECONDS = 4.0
_MODEL_SIZES = ("vocabulary_size", "embedding_size", "state_size", "language")


@setting_flags(_FLAGS)
def run(
    folder: ServerPath,
    config: Config = None,
    deadline: Annotated[float, Option(help="Seconds that a round lasts.")] = 60.0,
    close_early: Annotated[
        bool, Option("--close-early", help="End a round once its whole cohort has answered.")
    ] = False,
    keep_going: Annotated[
        bool, Option("--keep-going", help="Do not stop when next to no update arrives.")
    ] = False,
    training_seconds: Annotated[
        float | None,
        Option(help="With a helper, the time that each device gets. Default: a sixth of a round."),
    ] = None,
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
    if keep_going:
        again.append("--keep-going")
    if training_seconds is not None:
        again.append(f"--training-seconds={training_seconds:g}")
    with resumable(RunFolder(given["out"]).manifest, *again):
        finished = run_on_devices(
            ServerFolder(folder),
            given,
            deadline,
            close_early=close_early,
            keep_going=keep_going,
            training_seconds=training_seconds,
        )
    scored_on = scoring_data(RunFolder(given["out"]).read_manifest())
    print_run(finished, json, scored_on=scored_on)
    if not json and finished.metrics:
        print(printable(f"- The scores are not the devices'. They are on {scored_on}."))


@setting_flags(_FLAGS - ImageSettings.names() - {"resume", "task", "network"})
def demo(
    config: Config = None,
    devices: Annotated[int, Option(help="How many, each with one Chit-Chat user's text.")] = 3,
    browser: Annotated[
        bool,
        Option(
            "--browser", help="Print a link on which a browser can join, and train until stopped."
        ),
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Run a server, its proxy and some devices on loopback, train, and remove them again.

    With --helper it runs the second server too, and the devices mask their updates.
    """
    from fedpriv.deploy.demo import demo_deployment, helper_cap

    given = given_settings(config, flags)
    given = {"rounds": _DEMO_ROUNDS, "users_per_round": devices, **given}
    if browser:
        given = _for_browsers(given, given_settings(config, flags))
    require_count("devices", devices)
    if given.get("preset") == "images":
        raise InputError(
            "The demo's devices hold text; for images, set up a deployment of your own."
        )
    if "init" not in given:
        complete(given)
    RunFolder(given["out"]).require_unused()
    hooks = {name: given[name] for name in CLIENT_HOOKS if name in given}
    say = Display(bool(given.get("quiet"))).say
    cap = helper_cap(given, devices) if given.get("helper") else None
    seconds = None if cap is None else _DEMO_TRAINING_SECONDS
    with demo_deployment(devices, say, hooks, browser=browser, helper_cap=cap) as made:
        if browser:
            _train_with_browsers(made.server, given, seconds, json)
            return
        finished = run_on_devices(
            made.server, given, _DEMO_DEADLINE, close_early=True, training_seconds=seconds
        )
        sent = sum(len(folder.journal.sent()) for folder in made.devices)
        helpers = made.helper and made.helper.ledger().guarantee(finished.delta)
    facts = {"devices": devices, "nonprivate_updates_sent": sent}
    print_run(finished, json, **facts, helper_epsilon=helpers and helpers.epsilon)
    if not json:
        print(f"\nThe devices sent {sent} updates (an exact count, and so not private).")
        if helpers is not None:
            print(f"The server saw none of them. The helper's own ledger shows {helpers}.")
        print("A real run needs hundreds of devices.")


def _for_browsers(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return settings under which a handful of users' noise leaves the suggestions sensible."""
    chosen = {"rounds": _BROWSER_ROUNDS, "accountant": "rdp", "eval_every": 30}
    if given.keys().isdisjoint({"init", "preset", "task", "vocabulary", *_MODEL_SIZES}):
        chosen |= {"public_start": True, "server_lr": 1e-4}
    if given.keys().isdisjoint(NOISE_SETTINGS):
        chosen["noise_multiplier"] = 1.0
    return defaults | chosen | given | {"out": defaults["out"]}


def _train_with_browsers(
    server: ServerFolder, given: dict[str, Any], training_seconds: float | None, json: bool
) -> None:
    from fedpriv.deploy.server.invitations import invite

    links = invite(server, [f"browser {number}" for number in range(1, 4)], hours=24)
    first, *others = links.values()
    lines = ["Open this link in a browser on this machine. Ctrl-C ends the demo.", "", first, ""]
    lines += ["Each link enrols one browser. For other browsers or private windows:", *others, ""]
    lines.append("So few users give no privacy worth the name: this run's ε soon passes 100.")
    answer(json, {"address": first, "links": links, "out": given["out"]}, "\n".join(lines))
    sys.stdout.flush()
    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr):
        run_on_devices(
            server,
            given,
            _BROWSER_DEADLINE,
            close_early=False,
            keep_going=True,
            training_seconds=training_seconds,
        )
