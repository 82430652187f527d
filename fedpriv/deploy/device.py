"""A device: Flower's SuperNode for the connection, and this process for the training."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedpriv.deploy.device_folder import DeviceFolder
from fedpriv.deploy.local_data import LocalData, LocalTask
from fedpriv.deploy.services import ending, flower_command, free_port, spawn, tell
from fedpriv.durable import replace_file
from fedpriv.federation.client import create_client_app
from fedpriv.federation.link.runtime_api import Endpoint
from fedpriv.federation.link.supernode import answer_tasks, check_in
from fedpriv.training.hooks.spec import Hooks

_RETRY = 2.0  # seconds between looks for the server
_LONGEST_OUTAGE = 5  # seconds that a SuperNode tries by itself, with ever longer pauses


@dataclass(frozen=True)
class _Owner:
    sizes: Callable[[str], list[int]]
    admit: Callable[[dict[str, Any], str], None]
    tell: Callable[[str], None]


def take_part(folder: DeviceFolder, data: LocalData | LocalTask, hooks: Hooks) -> None:
    """Answer the server until interrupted or refused, and reconnect whenever it is back."""
    invitation, secrets = folder.read(), folder.secrets
    app = create_client_app(data, _Owner(data.sizes, folder.admit, tell), hooks)
    replace_file(secrets / "ca.crt", invitation.authority.encode(), secret=True)
    while True:
        _connect(folder)
        endpoint = Endpoint(port=free_port(), secret=os.urandom(32))
        replace_file(secrets / "tasks.secret", endpoint.secret, secret=True)
        command = flower_command(
            "flower-supernode",
            *("--superlink", invitation.address, "--root-certificates", secrets / "ca.crt"),
            *("--auth-supernode-private-key", folder.key, "--max-wait-time", _LONGEST_OUTAGE),
            *("--host", "127.0.0.1", "--port", endpoint.port, "--isolation", "process"),
            *("--superexec-auth-secret-file", secrets / "tasks.secret"),
        )
        with ending(spawn(command, secrets / "supernode.log")) as node:
            answer_tasks(endpoint, app, lambda: node.poll() is None, tell)
        folder.device.publish(ready=True, connected=False)
        tell(f"The connection ended; see {secrets / 'supernode.log'}.")
        time.sleep(_RETRY)


def _connect(folder: DeviceFolder) -> None:
    """Return once the server has accepted this device's key."""
    invitation, key, remembered = folder.read(), folder.private_key(), folder.secrets / "node"
    last = remembered.read_text() if remembered.exists() else ""
    server, told = (invitation.address, invitation.authority.encode()), False
    while (node := check_in(*server, key, int(last) if last.isdecimal() else None)) is None:
        if not told:
            tell(f"Waiting for the server at {invitation.address}.")
            folder.device.publish(ready=True, connected=False)
        told = True
        time.sleep(_RETRY)
    replace_file(remembered, str(node).encode(), secret=True)
    folder.device.publish(ready=True, connected=True)
    tell(f"Connected to {invitation.address}.")
