"""`fedpriv deploy`: setting up the server and the devices, and looking after them."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fedpriv.cli import deploy_helper
from fedpriv.cli.deploy_enrolment import enrol, invite, join, revoke
from fedpriv.cli.deploy_owner import device_status, policy
from fedpriv.cli.deploy_processes import ServerPath, device, server, server_or_device
from fedpriv.cli.deploy_run import demo, run
from fedpriv.cli.options import Json, answer
from fedpriv.deploy.certificates import as_pem
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.errors import warn

_STATES = {"running": "running", "busy": "running, but too busy to answer", "stopped": "stopped"}
_MOST_LISTED = 50  # devices; --json has all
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


def page(
    folder: ServerPath,
    certificate: Annotated[
        Path | None, Option(help="One that browsers trust, in PEM, with its chain.")
    ] = None,
    key: Annotated[Path | None, Option(help="The certificate's private key.")] = None,
    host: Annotated[str | None, Option(help="The page's name. Default: the server's.")] = None,
    port: Annotated[int, Option(help="A second port to open, for browsers.")] = 443,
    hosted_at: Annotated[
        str | None, Option(help="The address of the helper's page, if its operator hosts it.")
    ] = None,
    json: Json = False,
) -> None:
    """On the server: serve the page on which phones' browsers take part."""
    from fedpriv.deploy.browsers import set_page

    own = set_page(home := ServerFolder(folder), host, port, certificate, key, hosted_at).address
    address = home.page_address()
    said = f"From the server's next start on, links from 'fedpriv deploy invite' open {address}"
    if hosted_at is not None:
        said += f"\nThe helper's operator gives {own} to 'fedpriv deploy helper page' as --server."
    elif home.helper() is not None:
        warn("Browsers that get the page from this server must trust it; see `hosted_at`.")
    answer(json, {"address": address, "server": own}, said)


def status(folder: EitherPath, json: Json = False) -> None:
    """Show how the server in FOLDER is and who is online, or what the device there has sent."""
    home = server_or_device(folder)
    if isinstance(home, DeviceFolder):
        device_status(home, json)
        return
    from fedpriv.deploy.server.service import health_of

    health, place, training = health_of(home), home.read(), home.run.state()
    online, names = health.online, home.roster().devices
    devices = {name: as_pem(key) in online for name, key in names.items()}
    out, address = (training or {}).get("out"), place.at(place.host)
    helper = home.helper()
    lines = [
        f"Server   {_STATES[health.state]}; its address is {address}",
        f"Helper   {helper or 'none, so the server sees each update'}",
        f"Run      {out or 'none'}",
        f"Devices  {sum(devices.values()):,} of {len(devices):,} online",
    ]
    if home.awaits_restart():
        lines[1] += "; restart the server for that to apply"
    if health.state == "busy":
        lines[-1] = f"Devices  {len(devices):,} enrolled; it is not known who is online"
    elif len(devices) <= _MOST_LISTED:
        lines += [f"  {'online' if up else 'offline':<9}{name}" for name, up in devices.items()]
    overview: dict[str, Any] = {"running": health.state != "stopped", "state": health.state}
    overview |= {"address": address, "run": out, "devices": devices}
    overview["helper"] = helper and asdict(helper.facts())
    answer(json, overview, "\n".join(lines))


def stop(folder: EitherPath, json: Json = False) -> None:
    """Stop the device in FOLDER, or the server and its run, which can be resumed."""
    home = server_or_device(folder)
    services = [home.device] if isinstance(home, DeviceFolder) else [home.run, home.server]
    stopped = [service.name for service in services if service.stop()]
    said = f"Stopped the {' and the '.join(stopped)}." if stopped else "Nothing was running."
    answer(json, {"stopped": stopped}, said)


app = typer.Typer(help="Train on real devices, over TLS with enrolled keys.", no_args_is_help=True)
_SETTING_UP = (demo, init, page, invite, join, enrol, revoke, policy)
for command in (*_SETTING_UP, server, device, run, status, stop):
    app.command()(command)
app.add_typer(deploy_helper.app, name="helper")
