"""Making a device's folder and enrolling it, by an invitation link."""

import ssl
from pathlib import Path

import httpx

from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.fleet.connection import Connection, is_remote
from fedpriv.deploy.server.folder import Invitation
from fedpriv.deploy.server.invitations import Link, fingerprint
from fedpriv.errors import InputError
from fedpriv.runs.store.documents import parse_document


def join_by_link(folder: DeviceFolder, text: str) -> None:
    """Create the folder and enrol its key. After a failure, the same call can be made again."""
    link = Link.parse(text)
    try:
        invitation = _fetch_invitation(link)
        if not (folder.index.exists() and folder.read() == invitation):
            folder.create_for(invitation)
        trust = ssl.create_default_context(cadata=invitation.authority)
        with Connection(invitation.address, trust, folder.private_key()).session() as session:
            session.join(link.token)
    except httpx.HTTPError as error:
        raise InputError(
            f"Cannot reach the server at {link.address} ({error}). Try the same command again."
        ) from None


def _fetch_invitation(link: Link) -> Invitation:
    """Return the server's authority. Nothing vouches for it on the way but the link's hash."""
    address = f"https://{link.address}/v1/invitation"
    answer = httpx.get(address, verify=False, trust_env=is_remote(link.address))
    remedy = "Ask for a new link."
    content = answer.raise_for_status().content
    invitation = parse_document(content, Path("The server's invitation"), Invitation, remedy)
    if fingerprint(invitation.authority) != link.authority:
        raise InputError(f"{link.address} is not the server that made this link. {remedy}")
    return Invitation(link.address, invitation.authority)
