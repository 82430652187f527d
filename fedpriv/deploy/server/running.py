"""A run on the enrolled devices, with the settings of a simulation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.deploy.certificates import load_public_key
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.errors import InputError, require_number, warn
from fedpriv.privacy.secure_aggregation.sealing import key_bytes
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import names_with
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.run_store import RunStore, Status
from fedpriv.runs.tasks.registry import family_of

if TYPE_CHECKING:
    from fedpriv.federation.populations.masked_devices import Masking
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
    training_seconds: float | None = None,
) -> "Run":
    """Train on the roster. The settings' `data` are the server's own, and only evaluated on.

    With a helper, each device gets `training_seconds`, by default a sixth of the deadline.
    """
    require_number("deadline", deadline, most=40_000)  # Flower's messages expire after 12 hours
    given = {name: value for name, value in given.items() if name not in SIMULATION_ONLY}
    if _uses_helper(folder, given):
        given["helper"] = True
    if not folder.roster().devices:
        raise InputError("No device is enrolled; add some with 'fedpriv deploy invite' or 'enrol'.")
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
    if folder.awaits_restart():
        raise InputError(
            "The helper has changed since the server was started, which browsers would not hear "
            "of. Stop the server with 'fedpriv deploy stop', and start it again."
        )
    if Path(given["out"]).resolve().is_relative_to(folder.secrets.resolve()):
        raise InputError("A run folder is for sharing; choose an `out` outside the secrets.")
    with folder.run.claimed(), open_run(given) as run:
        _mark_deployed(folder, run, close_early)
        folder.run.publish(out=given["out"])
        from fedpriv.deploy.server.runtime import DeviceRuntime
        from fedpriv.runs.train import train

        with ExitStack() as stack:
            display = stack.enter_context(Display(run.settings.running.quiet))
            masking = None
            if run.settings.privacy.helper:
                _note_page_host(folder, run)
                seconds = _training_seconds(training_seconds, deadline)
                masking = stack.enter_context(_with_helper(folder, run, seconds, display.say))
            elif training_seconds is not None:
                raise InputError("`training_seconds` is for a run with a helper; leave it out.")
            display.say(f"The model is scored on {scoring_data(run.manifest)}.")
            runtime = DeviceRuntime(
                folder=folder,
                deadline=deadline,
                close_early=close_early,
                keep_going=keep_going,
                say=display.say,
                note_page_host=partial(_note_page_host, folder, run),
                masking=masking,
            )
            return train(run, runtime=runtime, display=display)


def scoring_data(manifest: Manifest) -> str:
    """Name what a deployed run is scored on, which is never the devices' data."""
    return family_of(manifest).describe_evaluation(manifest.run_settings)


def _mark_deployed(folder: ServerFolder, run: RunStore, close_early: bool) -> None:
    if run.status is not Status.NEW and not run.manifest.on_devices:
        raise InputError("That run is a simulation; continue it with 'fedpriv simulate'.")
    family_of(run.manifest).check_deployable(run.settings)
    caveats = {*run.manifest.caveats}
    if not run.settings.privacy.helper:
        caveats.add("devices")
    if close_early:
        caveats.add("closed-early")
    run.record(on_devices=True, caveats=sorted(caveats))
    run.save_manifest()


def _note_page_host(folder: ServerFolder, run: RunStore) -> None:
    """Record whom browsers have to trust for their code, in a run with a helper."""
    if host := (folder.server.state() or {}).get("page_from"):
        run.add_caveat(f"{host}-page")


def _uses_helper(folder: ServerFolder, given: Mapping[str, Any]) -> bool:
    """Say whether the run has a helper, whatever a simulation's configuration says of one."""
    run = RunFolder(given["out"])
    if given.get("resume") and run.manifest.exists():
        return run.read_manifest().is_masked
    return folder.helper() is not None


def _training_seconds(given: float | None, deadline: float) -> float:
    from fedpriv.federation.masked_turns import SETTLING_SECONDS
    from fedpriv.federation.wire import MOST_TRAINING_SECONDS

    seconds = min(deadline / 6, MOST_TRAINING_SECONDS) if given is None else given
    require_number("training_seconds", seconds, most=MOST_TRAINING_SECONDS)
    if seconds + SETTLING_SECONDS >= deadline:
        raise InputError(
            "Devices upload a second after their `training_seconds`, which is past the `deadline`. "
            "Lower the first, or raise the second."
        )
    return seconds


@contextmanager
def _with_helper(
    folder: ServerFolder, run: RunStore, training_seconds: float, say: Callable[[str], None]
) -> Iterator["Masking"]:
    """Record the run's helper, and hold a link to it for the block."""
    from fedpriv.deploy.helper.link import HelperLink
    from fedpriv.federation.populations.masked_devices import Masking

    if (card := folder.helper()) is None:
        raise InputError("This server has no helper; run 'fedpriv deploy helper use'.")
    if run.manifest.helper is not None and run.manifest.helper.fingerprint != card.fingerprint:
        raise InputError(
            "This run began with another helper, whose cap its statement quotes. Start a new run "
            "from its model with `init`."
        )
    run.record(helper=card.facts())
    run.save_manifest()
    say(f"The helper is {card}.")
    with HelperLink(folder, card, say) as link:
        yield Masking(
            helper=link,
            helper_key=key_bytes(card.key),
            device_key=lambda user: key_bytes(load_public_key(folder.node_keys()[user])),
            training_seconds=training_seconds,
        )
