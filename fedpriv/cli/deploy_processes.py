"""`fedpriv deploy server` and `fedpriv deploy device`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedpriv.cli.options import Json, answer, setting_flags
from fedpriv.data.origin import ReadOptions
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.services import Service
from fedpriv.errors import InputError
from fedpriv.runs.config.algorithm import hooks_of
from fedpriv.runs.config.settings import Settings
from fedpriv.training.hooks.spec import CLIENT_HOOKS

ServerPath = Annotated[Path, Argument(help="The server's folder.")]
Detach = Annotated[bool, Option("--detach", help="Return once it runs in the background.")]
_COLUMNS = ("user_column", "text_column", "image_column", "label_column")


def server(folder: ServerPath, detach: Detach = False, json: Json = False) -> None:
    """On the server: run Flower's SuperLink on loopback, behind nginx, until stopped."""
    home = ServerFolder(folder)
    home.read()
    if detach:
        detach_service(home.server, json)
        return
    from fedpriv.deploy.server.service import serve

    with suppress(KeyboardInterrupt):
        serve(home)
    answer(json, {"running": False}, "Stopped.")


@setting_flags({*_COLUMNS, "format", "encoding", "skip_broken", *CLIENT_HOOKS})
def device(
    folder: Annotated[Path, Argument(help="The device's folder.")],
    data: Annotated[
        list[Path] | None,
        Option(help="This user's text or images: a file or a folder; may be repeated."),
    ] = None,
    user: Annotated[str | None, Option(help="Whose rows to use, in a table of several.")] = None,
    task: Annotated[
        str | None, Option(help="Or a Task with this one user, as for simulate.")
    ] = None,
    detach: Detach = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """On a device: train on its own data whenever the server asks, until stopped."""
    home = DeviceFolder(folder)
    home.read()
    if bool(data) == bool(task):
        raise InputError("Give either `data`, this user's text or images, or `task`.")
    flags = {name: value for name, value in flags.items() if value is not None}
    hooks = hooks_of(Settings.from_flat(flags).training)
    flags = {name: value for name, value in flags.items() if name not in CLIENT_HOOKS}
    if detach:
        detach_service(home.device, json)
        return
    from fedpriv.deploy.device.local_data import LocalData, LocalTask
    from fedpriv.deploy.device.own_data import OwnData
    from fedpriv.deploy.device.service import take_part

    with suppress(KeyboardInterrupt), home.device.claimed():
        if task:
            take_part(home, LocalTask(task), hooks)
        else:
            options, cache = ReadOptions(**flags), home.secrets / "cache"
            own = OwnData(paths=data or [], options=options, user=user, cache=cache)
            take_part(home, LocalData(own, hides_failures=home.helper() is not None), hooks)
    answer(json, {"running": False}, "Stopped.")


def server_or_device(folder: Path) -> ServerFolder | DeviceFolder:
    """Return whichever of the two a folder is."""
    for home in (ServerFolder(folder), DeviceFolder(folder)):
        if home.index.is_file():
            return home
    raise InputError(
        f"{folder} is no server's or device's; give a folder of init or of join. A helper's own "
        "commands begin with 'fedpriv deploy helper'."
    )


def detach_service(service: Service, json: bool) -> None:
    """Run this same command in the background, and return once it is ready."""
    arguments = [argument for argument in sys.argv[1:] if argument not in ("--detach", "--json")]
    process = service.launch(arguments, detached=True)
    service.await_ready(process)
    facts = {"running": True, "pid": process.pid, "log": str(service.log)}
    answer(json, facts, f"The {service.name} is running. Its log is {service.log}")
