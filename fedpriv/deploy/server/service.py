"""The server: Flower's SuperLink and the front desk on loopback, behind a proxy."""

import os
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import httpx

from fedpriv.deploy.addresses import Deployment
from fedpriv.deploy.fleet.desk import open_desk
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.server.proxy import configure_proxy, find_nginx, page_host, raise_file_limit
from fedpriv.deploy.services import ending, free_port, last_line, python_command, spawn, tell
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.federation.link.runtime_api import Endpoint
from fedpriv.federation.link.superlink import Busy, SuperLink, Unreachable

_PATIENCE = 10.0  # seconds, after which a server that is running counts as busy


@dataclass(frozen=True)
class Health:
    """How the server is, and the public keys of the devices that are online."""

    state: Literal["running", "busy", "stopped"]
    supernodes: frozenset[bytes] = frozenset()  # devices of earlier releases
    watching: frozenset[bytes] = frozenset()

    @property
    def online(self) -> frozenset[bytes]:
        """The devices of either kind."""
        return self.supernodes | self.watching


def serve(folder: ServerFolder) -> None:
    """Run until interrupted, starting both programs again if either ends."""
    deployment, nginx = folder.read(), find_nginx()
    with folder.server.claimed():
        for name in ("superlink.log", "proxy.log"):  # older releases' logs can name cohorts
            (folder.secrets / name).unlink(missing_ok=True)
        while True:
            replace_file(folder.secrets / "tasks.secret", secret := os.urandom(32), secret=True)
            with open_desk(folder, secret) as desk:
                _serve_once(folder, deployment, nginx, desk)
            folder.server.publish()
            tell(f"The SuperLink or the proxy ended; their logs are in {folder.secrets}.")


def running_endpoint(folder: ServerFolder) -> Endpoint | None:
    """Return the SuperLink's address and credentials, or None if it is not running."""
    state = folder.server.state() or {}
    return _endpoint(folder, state["port"]) if state.get("ready") else None


def watching_devices(folder: ServerFolder) -> frozenset[bytes]:
    """Return the keys of the devices that have lately said hello. It raises `Unreachable`."""
    return frozenset(key.encode() for key in _ask_desk(folder, "/online").json())


def notice_secret(folder: ServerFolder) -> bytes:
    """Return the running server's secret behind the notice. It raises `Unreachable`."""
    return _ask_desk(folder, "/notice-secret").content


def _ask_desk(folder: ServerFolder, path: str) -> httpx.Response:
    state = folder.server.state() or {}
    if "desk" not in state:
        raise Unreachable("the server is not running")
    headers = {"fedpriv-operator": (folder.secrets / "tasks.secret").read_bytes().hex()}
    address = f"http://127.0.0.1:{state['desk']}{path}"
    # It is plain HTTP, so no certificates need to be loaded.
    answer = httpx.get(address, headers=headers, timeout=_PATIENCE, trust_env=False, verify=False)
    return answer.raise_for_status()


def health_of(folder: ServerFolder) -> Health:
    """Ask the server how it is."""
    try:
        if (endpoint := running_endpoint(folder)) is None:
            return Health("stopped")
        watching = frozenset() if folder.runs_earlier_release() else watching_devices(folder)
        with SuperLink(endpoint, _PATIENCE) as link:
            return Health("running", frozenset(link.supernodes()), watching)
    except Busy:
        return Health("busy")
    except Unreachable:
        return Health("stopped")


def _endpoint(folder: ServerFolder, port: int) -> Endpoint:
    secret = (folder.secrets / "tasks.secret").read_bytes()
    return Endpoint(port=port, secret=secret, authority=folder.authority.read_bytes())


def _serve_once(folder: ServerFolder, deployment: Deployment, nginx: str, desk: int) -> None:
    secrets, port, file_limit = folder.secrets, free_port(), raise_file_limit()
    behind = {"superlink": f"127.0.0.1:{port}", "desk": f"127.0.0.1:{desk}"}
    helper = folder.helper()
    served = {"page_from": page_host(folder), "helper": helper and helper.fingerprint}
    configure_proxy(folder, deployment, **behind, file_limit=file_limit)
    # Its state stays in memory, so that no cohort and no update reaches the disk.
    superlink = python_command(
        *("fedpriv.deploy.fleet.superlink_main", folder.path),
        *("--host", "127.0.0.1", "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", folder.authority, "--ssl-certfile", folder.certificate),
        *("--ssl-keyfile", folder.key, "--disable-runtime-dependency-installation"),
        *("--isolation", "process", "--superexec-auth-secret-file", secrets / "tasks.secret"),
    )
    with ending(spawn(superlink, secrets / "superlink.log")) as link_process:
        _wait_until_ready(
            link_process, lambda: _accepts("127.0.0.1", port), secrets / "superlink.log"
        )
        (secrets / "nginx.pid").unlink(missing_ok=True)
        command = [nginx, "-p", f"{secrets}/", "-c", "nginx.conf", "-e", "stderr"]
        with ending(spawn(command, secrets / "proxy.log")) as proxy:
            _wait_until_ready(proxy, (secrets / "nginx.pid").exists, secrets / "proxy.log")
            folder.server.publish(ready=True, port=port, desk=desk, file_limit=file_limit, **served)
            tell(f"Devices can connect to {deployment.at(deployment.host)}.")
            while link_process.poll() is None and proxy.poll() is None:
                time.sleep(0.5)


def _wait_until_ready(
    process: "subprocess.Popen[bytes]", ready: Callable[[], bool], log: Path
) -> None:
    while not ready():
        if process.poll() is not None:
            cause = last_line(log)
            if "bind()" in cause:
                raise InputError(
                    "The proxy cannot listen on the deployment's address and port; stop what "
                    f"does, or see {log}."
                )
            raise RuntimeError(f"The server did not start: {cause} (see {log})")
        time.sleep(0.1)


def _accepts(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
