"""Reaching a server of an earlier release, which needs Flower's SuperNode to stay connected."""

import os
import time
from typing import TYPE_CHECKING

from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.services import ending, free_port, python_command, spawn, tell
from fedpriv.durable import replace_file

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp

_RETRY = 2.0  # seconds
_LONGEST_OUTAGE = 5  # seconds that a SuperNode tries by itself, with ever longer pauses


def answer_through_supernode(folder: DeviceFolder, app: "ClientApp") -> None:
    """Answer the server until the connection ends. It may then have been upgraded."""
    from fedpriv.federation.link.runtime_api import Endpoint
    from fedpriv.federation.link.supernode import answer_tasks, check_in

    invitation, secrets = folder.read(), folder.secrets
    remembered, authority = secrets / "node", invitation.authority.encode()
    last = remembered.read_text() if remembered.exists() else ""
    last_node = int(last) if last.isdecimal() else None
    if (node := check_in(invitation.address, authority, folder.private_key(), last_node)) is None:
        time.sleep(_RETRY)
        return
    replace_file(remembered, str(node).encode(), secret=True)
    folder.device.publish(ready=True, connected=True)
    tell(f"Connected to {invitation.address}.")
    endpoint = Endpoint(port=free_port(), secret=os.urandom(32))
    replace_file(secrets / "ca.crt", authority, secret=True)
    replace_file(secrets / "tasks.secret", endpoint.secret, secret=True)
    command = python_command(
        "fedpriv.federation.link.programs",
        *("--superlink", invitation.address, "--root-certificates", secrets / "ca.crt"),
        *("--auth-supernode-private-key", folder.key, "--max-wait-time", _LONGEST_OUTAGE),
        *("--host", "127.0.0.1", "--port", endpoint.port, "--isolation", "process"),
        *("--superexec-auth-secret-file", secrets / "tasks.secret"),
    )
    with ending(spawn(command, secrets / "supernode.log")) as process:
        answer_tasks(endpoint, app, lambda: process.poll() is None, tell)
    folder.device.publish(ready=True, connected=False)
    tell(f"The connection ended; see {secrets / 'supernode.log'}.")
    time.sleep(_RETRY)
