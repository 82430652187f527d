"""`fedpriv deploy`: setting up the server and the devices, and looking after them."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fedpriv.cli.deploy_processes import ServerPath, device, server
from fedpriv.cli.deploy_run import demo, run
from fedpriv.cli.options import Json, answer
from fedpriv.deploy.certificates import as_pem, read_public_key
from fedpriv.deploy.device_folder import DeviceFolder
from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.errors import InputError

Name = Annotated[str, Argument(help="One for each person.")]
EitherPath = Annotated[Path, Argument(help="The server's folder, or a device's.")]


def init(
    folder: ServerPath,
    host: Annotated[str, Option(help="The name or address at which devices reach the server.")],
    port: Annotated[int, Option(help="The one port to open to them.")] = 8443,
    listen: Annotated[
        str | None, Option(help="The address to listen on. Default: all, unless --host is local.")
    ] = None,
    json: Json = False,
) -> None:
    """On the server: create FOLDER, with a certificate authority and the server's certificate."""
    home = ServerFolder(folder)
    home.create(host, port, listen)
    facts = {"out": str(home.path), "invitation": str(home.invitation)}
    answer(json, facts, f"Copy {home.invitation} to each device, for 'fedpriv deploy join'.")


def join(
    folder: Annotated[Path, Argument(help="The device's new folder.")],
    invitation: Annotated[Path, Argument(help="The server's invitation.json.")],
    json: Json = False,
) -> None:
    """On a device: create FOLDER, with a private key that never leaves it."""
    home = DeviceFolder(folder)
    home.create(invitation)
    facts = {"out": str(home.path), "public_key": str(home.public_key)}
    answer(json, facts, f"Copy {home.public_key} to the server, for 'fedpriv deploy enrol'.")


def enrol(
    folder: ServerPath,
    name: Name,
    public_key: Annotated[Path, Argument(help="The device's device.pub.")],
    json: Json = False,
) -> None:
    """On the server: add a device to the roster, by its PUBLIC_KEY file."""
    with (home := ServerFolder(folder)).changing_roster() as roster:
        roster.enrol(name, read_public_key(public_key))
    _apply(home, len(roster.devices), json)


def revoke(folder: ServerPath, name: Name, json: Json = False) -> None:
    """On the server: remove a device from the roster, and refuse its key from now on."""
    with (home := ServerFolder(folder)).changing_roster() as roster:
        roster.revoke(name)
    _apply(home, len(roster.devices), json)


def status(folder: EitherPath, json: Json = False) -> None:
    """Show whether the server or device in FOLDER is running, and who is online."""
    home = _either(folder)
    if isinstance(home, DeviceFolder):
        state, address = home.device.state(), home.read().address
        connected = bool(state and state.get("connected"))
        how = "stopped" if state is None else "connected" if connected else "waiting"
        facts = {"running": state is not None, "connected": connected, "address": address}
        answer(json, facts, f"Device  {how}; its server is {address}")
        return
    from fedpriv.deploy.server import online_devices

    online, place, training = online_devices(home), home.read(), home.run.state()
    devices = {name: as_pem(key) in (online or ()) for name, key in home.roster().devices.items()}
    out, address = (training or {}).get("out"), place.at(place.host)
    lines = [
        f"Server   {'stopped' if online is None else 'running'}; its address is {address}",
        f"Run      {out or 'none'}",
        f"Devices  {sum(devices.values()):,} of {len(devices):,} online",
        *(f"  {'online' if up else 'offline':<9}{name}" for name, up in devices.items()),
    ]
    overview: dict[str, Any] = {"running": online is not None, "address": address, "run": out}
    answer(json, overview | {"devices": devices}, "\n".join(lines))


def stop(folder: EitherPath, json: Json = False) -> None:
    """Stop the device in FOLDER, or the server and its run, which can be resumed."""
    home = _either(folder)
    services = [home.device] if isinstance(home, DeviceFolder) else [home.run, home.server]
    stopped = [service.name for service in services if service.stop()]
    said = f"Stopped the {' and the '.join(stopped)}." if stopped else "Nothing was running."
    answer(json, {"stopped": stopped}, said)


def _apply(home: ServerFolder, devices: int, json: bool) -> None:
    if home.server.state() is not None:
        from fedpriv.deploy.server import apply_roster

        apply_roster(home)
    answer(json, {"devices": devices}, f"Devices enrolled: {devices:,}")


def _either(folder: Path) -> ServerFolder | DeviceFolder:
    for home in (ServerFolder(folder), DeviceFolder(folder)):
        if home.index.is_file():
            return home
    raise InputError(f"{folder} is no server's or device's; give a folder of init or of join.")


app = typer.Typer(help="Train on real devices, over TLS with enrolled keys.", no_args_is_help=True)
for command in (demo, init, join, enrol, revoke, server, device, run, status, stop):
    app.command()(command)
