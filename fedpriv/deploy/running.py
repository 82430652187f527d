"""A run on the enrolled devices, with the settings of a simulation."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.errors import InputError, require_number, warn
from fedpriv.runs.config.settings import group
from fedpriv.runs.opening import OpenRun, open_run
from fedpriv.runs.output.progress import Display

if TYPE_CHECKING:
    from fedpriv.runs.output.summary import Run

# A configuration may keep these; they say how users are simulated, and devices need no telling.
SIMULATION_ONLY = group("Rehearsal") | {"workers", "ray_address", "device", "backend"}
_DEVICE_POLL = 3  # seconds between a SuperNode's looks for a message


def run_on_devices(
    folder: ServerFolder, given: Mapping[str, Any], deadline: float, *, close_early: bool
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
    if deadline <= _DEVICE_POLL:
        warn(
            f"Devices look for a message every {_DEVICE_POLL} seconds, so many will miss a "
            f"`deadline` of {deadline:g}. Their rounds are charged all the same."
        )
    if not (folder.server.state() or {}).get("ready"):
        raise InputError("The server is not running; start it with 'fedpriv deploy server'.")
    if Path(given["out"]).resolve().is_relative_to(folder.secrets.resolve()):
        raise InputError("A run folder is for sharing; choose an `out` outside the secrets.")
    with folder.run.claimed(), open_run(given, own_task=False) as run:
        _mark_deployed(run, close_early)
        folder.run.publish(out=given["out"])
        from fedpriv.deploy.site import devices_site
        from fedpriv.runs.train import train

        with Display(run.settings.quiet) as display:
            display.say(f"The model is scored on {scoring_data(run.manifest.settings)}.")
            place = partial(devices_site, folder, deadline, close_early, display.say)
            return train(run, None, run.settings.data, place, display)


def scoring_data(settings: Mapping[str, Any]) -> str:
    """Name what a deployed run is scored on, which is never the devices' data."""
    if settings.get("task"):
        return f"what the server's task {settings['task']} evaluates on"
    if settings.get("data"):
        return f"the held-out users of {', '.join(settings['data'])}"
    return "the held-out users of the Chit-Chat corpus, since no --data was given"


def _mark_deployed(run: OpenRun, close_early: bool) -> None:
    settings, manifest = run.settings, run.manifest
    if run.started is not None and not manifest.on_devices:
        raise InputError("That run is a simulation; continue it with 'fedpriv simulate'.")
    if settings.vocabulary == "private" and settings.init is None:
        raise InputError("Devices send no words, so `vocabulary` must be public or a file.")
    if settings.model is not None:
        raise InputError("Devices download no pretrained `model`; give both sides a `task`.")
    manifest.on_devices = True
    manifest.caveats = sorted({*manifest.caveats, "devices", *["closed-early"] * close_early})
    if run.folder is not None:
        run.folder.write_manifest(run.manifest)
