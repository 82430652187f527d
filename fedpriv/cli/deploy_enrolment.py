"""The commands of `fedpriv deploy` that decide who takes part."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedpriv.cli.deploy_processes import ServerPath
from fedpriv.cli.options import Json, answer
from fedpriv.data.encoding import read_unicode
from fedpriv.deploy.certificates import read_public_key
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.server import invitations
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.errors import InputError, warn

_NAME = "One for each person."
_LARGEST_LIST = 50_000_000  # bytes of names


def join(
    folder: Annotated[Path, Argument(help="The device's new folder.")],
    invitation: Annotated[
        str, Argument(help="An invitation link, in quotes, or the server's invitation.json.")
    ],
    json: Json = False,
) -> None:
    """On a device: create FOLDER, with a private key that never leaves it."""
    home, is_link = DeviceFolder(folder), invitation.strip().startswith(("https://", "http://"))
    facts = {"out": str(home.path), "public_key": str(home.public_key), "enrolled": is_link}
    if is_link:
        from fedpriv.deploy.device.joining import join_by_link

        join_by_link(home, invitation)
        answer(json, facts, "This device is enrolled. Start it with 'fedpriv deploy device'.")
        return
    home.create(Path(invitation))
    answer(json, facts, f"Copy {home.public_key} to the server, for 'fedpriv deploy enrol'.")


def enrol(
    folder: ServerPath,
    name: Annotated[str | None, Argument(help=_NAME)] = None,
    public_key: Annotated[Path | None, Argument(help="The device's device.pub.")] = None,
    keys: Annotated[
        Path | None, Option("--from", help="Or a folder, in which each NAME.pub is one device.")
    ] = None,
    json: Json = False,
) -> None:
    """On the server: add devices to the roster by their public keys, either all or none."""
    home = ServerFolder(folder)
    home.read()
    if keys is not None and name is None:
        devices = _keys_in(keys)
    elif keys is None and name is not None and public_key is not None:
        devices = [(name, read_public_key(public_key))]
    else:
        raise InputError(
            "Give a NAME and its PUBLIC_KEY file, or else `from` with a folder of keys."
        )
    with home.changing_roster() as roster:
        before = len(roster.devices)
        roster.enrol_all(devices)
    _answer_roster(home, json, len(roster.devices), enrolled=len(roster.devices) - before)


def _keys_in(folder: Path) -> list[tuple[str, str]]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".pub")
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    # Copying from macOS leaves a hidden ._NAME.pub beside each file.
    devices = [
        (path.stem, read_public_key(path)) for path in paths if not path.name.startswith(".")
    ]
    if not devices:
        raise InputError(f"{folder} has no key; put each device's device.pub there as NAME.pub.")
    return devices


def invite(
    folder: ServerPath,
    names: Annotated[list[str] | None, Argument(help=_NAME)] = None,
    listed: Annotated[
        Path | None, Option("--from", help="Or a text file with one name on each line.")
    ] = None,
    hours: Annotated[float, Option(help="How long the links last.")] = 72.0,
    json: Json = False,
) -> None:
    """On the server: print a link for each name, which enrols one browser or device."""
    names = list(names or [])
    if listed is not None:
        try:
            names += filter(str.strip, read_unicode(listed, _LARGEST_LIST).splitlines())
        except OSError as error:
            raise InputError(f"Cannot read {listed}: {error.strerror}.") from None
    if not names:
        raise InputError("Give the NAMES to invite, or `from` with a file of them.")
    links = invitations.invite(ServerFolder(folder), names, hours)
    lines = (f"{name}\t{link}" for name, link in links.items())
    answer(json, {"links": links, "hours": hours}, "\n".join(lines))


def revoke(
    folder: ServerPath, name: Annotated[str, Argument(help=_NAME)], json: Json = False
) -> None:
    """On the server: remove a device from the roster for good, and cancel any link to it."""
    invitations.withdraw(home := ServerFolder(folder), name)
    _answer_roster(home, json, len(home.roster().devices))


def _answer_roster(home: ServerFolder, json: bool, devices: int, **facts: int) -> None:
    if home.runs_earlier_release():
        warn("An earlier release of fedpriv started this server. Restart it to apply this change.")
    answer(json, {"devices": devices, **facts}, f"Devices enrolled: {devices:,}")
