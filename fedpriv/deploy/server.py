"""The server: a SuperLink on loopback, behind a proxy that forwards only the devices' API."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from fedpriv.deploy.server_folder import Deployment, ServerFolder
from fedpriv.deploy.services import ending, flower_command, free_port, last_line, spawn, tell
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.federation.link.runtime_api import Endpoint
from fedpriv.federation.link.superlink import SuperLink, Unreachable


def find_nginx() -> str:
    """Return the path of nginx, the reverse proxy."""
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    if (found := shutil.which("nginx", path=path)) is None:
        raise InputError(
            "The server needs nginx. Install it, such as with: apt install nginx-light"
        )
    return found


def serve(folder: ServerFolder) -> None:
    """Run until interrupted, starting both programs again if either ends."""
    deployment, nginx = folder.read(), find_nginx()
    with folder.server.claimed():
        for name in ("superlink.log", "proxy.log"):  # older releases' logs can name cohorts
            (folder.secrets / name).unlink(missing_ok=True)
        while True:
            _serve_once(folder, deployment, nginx)
            folder.server.publish()
            tell(f"The SuperLink or the proxy ended; their logs are in {folder.secrets}.")


def running_endpoint(folder: ServerFolder) -> Endpoint | None:
    """Return the SuperLink's address and credentials, or None if it is not running."""
    state = folder.server.state() or {}
    return _endpoint(folder, state["port"]) if state.get("ready") else None


def apply_roster(folder: ServerFolder) -> None:
    """Make a running server admit exactly the enrolled devices, as one does when it starts."""
    with folder.changing_roster() as roster:
        if (endpoint := running_endpoint(folder)) is not None:
            with SuperLink(endpoint) as link:
                link.admit_only(roster.node_keys().values())


def online_devices(folder: ServerFolder) -> set[bytes] | None:
    """Return the public keys of the connected devices, or None if the server is down."""
    try:
        if (endpoint := running_endpoint(folder)) is None:
            return None
        with SuperLink(endpoint) as link:
            return set(link.online())
    except Unreachable:
        return None


def _endpoint(folder: ServerFolder, port: int) -> Endpoint:
    secret = (folder.secrets / "tasks.secret").read_bytes()
    return Endpoint(port=port, secret=secret, authority=folder.authority.read_bytes())


def _serve_once(folder: ServerFolder, deployment: Deployment, nginx: str) -> None:
    secrets, port = folder.secrets, free_port()
    replace_file(secrets / "tasks.secret", os.urandom(32), secret=True)
    endpoint = _endpoint(folder, port)
    template = files("fedpriv.deploy").joinpath("nginx.conf").read_text()
    config = template.replace("@LISTEN@", deployment.at(deployment.listen))
    config = config.replace("@SUPERLINK@", endpoint.address)
    replace_file(secrets / "nginx.conf", config.encode(), secret=True)
    (secrets / "proxy").mkdir(exist_ok=True)
    # Its state stays in memory, so that no cohort and no update reaches the disk.
    superlink = flower_command(
        "flower-superlink",
        *("--host", "127.0.0.1", "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", folder.authority, "--ssl-certfile", folder.certificate),
        *("--ssl-keyfile", folder.key, "--disable-runtime-dependency-installation"),
        *("--isolation", "process", "--superexec-auth-secret-file", secrets / "tasks.secret"),
    )
    with ending(spawn(superlink, secrets / "superlink.log")) as link_process:
        _wait_until_ready(
            link_process, lambda: _accepts("127.0.0.1", port), secrets / "superlink.log"
        )
        # Under the lock, no enrolment or revocation can fall between reading and being ready.
        with folder.changing_roster() as roster, SuperLink(endpoint) as link:
            link.admit_only(roster.node_keys().values())
            (secrets / "nginx.pid").unlink(missing_ok=True)
            command = [nginx, "-p", f"{secrets}/", "-c", "nginx.conf", "-e", "stderr"]
            proxy = spawn(command, secrets / "proxy.log")
            _wait_until_ready(proxy, (secrets / "nginx.pid").exists, secrets / "proxy.log")
            folder.server.publish(ready=True, port=port)
        with ending(proxy):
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
