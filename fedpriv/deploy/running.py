"""A run on the enrolled devices, with the settings of a simulation."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.errors import InputError, require_number, warn
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import names_with
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.run_store import RunStore, Status
from fedpriv.runs.tasks.registry import family_of

if TYPE_CHECKING:
    from fedpriv.runs.output.summary import Run

# A configuration may keep these; they say how users are simulated, and devices need no telling.
SIMULATION_ONLY = names_with(Trait.SIMULATION_ONLY)
_SHORTEST_TURN = 3  # seconds


def run_on_devices(
    folder: ServerFolder,
    given: Mapping[str, Any],
    deadline: float,
    *,
    close_early: bool,
    keep_going: bool = False,
) -> "Run":
    """Train on the roster. The settings' `data` are the server's own, and only evaluated on."""
    require_number("deadline", deadline, most=40_000)  # Flower's messages expire after 12 hours
    given = {name: value for name, value in given.items() if name not in SIMULATION_ONLY}
    if not folder.roster().devices:
        raise InputError("No device is enrolled; add some with 'fedpriv deploy enrol'.")
    if alike := folder.roster().lookalikes():
        warn(
            f"{', '.join(map(repr, alike))} are enrolled as different users. ε does not hold for "
            "a person with two devices; remove one with 'fedpriv deploy revoke'."
        )
    if deadline <= _SHORTEST_TURN:
        warn(
            f"A device's turn takes about {_SHORTEST_TURN} seconds at the least, so many will miss "
            f"a `deadline` of {deadline:g}. Their rounds are charged all the same."
        )
    if not (folder.server.state() or {}).get("ready"):
        raise InputError("The server is not running; start it with 'fedpriv deploy server'.")
    if folder.runs_earlier_release():
        raise InputError(
            "An earlier release of fedpriv started this server. Stop it with 'fedpriv deploy stop' "
            "and start it again; its devices reconnect by themselves."
        )
    if Path(given["out"]).resolve().is_relative_to(folder.secrets.resolve()):
        raise InputError("A run folder is for sharing; choose an `out` outside the secrets.")
    with folder.run.claimed(), open_run(given) as run:
        _mark_deployed(run, close_early)
        folder.run.publish(out=given["out"])
        from fedpriv.deploy.runtime import DeviceRuntime
        from fedpriv.runs.train import train

        with Display(run.settings.running.quiet) as display:
            display.say(f"The model is scored on {scoring_data(run.manifest)}.")
            runtime = DeviceRuntime(
                folder=folder,
                deadline=deadline,
                close_early=close_early,
                keep_going=keep_going,
                say=display.say,
            )
            return train(run, runtime=runtime, display=display)


def scoring_data(manifest: Manifest) -> str:
    """Name what a deployed run is scored on, which is never the devices' data."""
    return family_of(manifest).describe_evaluation(manifest.run_settings)


def _mark_deployed(run: RunStore, close_early: bool) -> None:
    if run.status is not Status.NEW and not run.manifest.on_devices:
        raise InputError("That run is a simulation; continue it with 'fedpriv simulate'.")
    family_of(run.manifest).check_deployable(run.settings)
    caveats = {*run.manifest.caveats, "devices"}
    if close_early:
        caveats.add("closed-early")
    run.record(on_devices=True, caveats=sorted(caveats))
    run.save_manifest()
