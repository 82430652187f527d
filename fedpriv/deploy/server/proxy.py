"""Setting nginx up for a deployment."""

import os
import resource
import shutil
import uuid
from importlib.resources import files
from pathlib import Path
from typing import Literal

from fedpriv.deploy.addresses import Deployment
from fedpriv.deploy.page_files import page_content, page_headers
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.durable import replace_file
from fedpriv.errors import InputError

_MOST_FILES = 65_536
_FILES_A_CONNECTION = 2  # the device's socket, and a file or another socket behind it


def find_nginx() -> str:
    """Return the path of nginx, the reverse proxy."""
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    if (found := shutil.which("nginx", path=path)) is None:
        raise InputError(
            "The server needs nginx. Install it, such as with: apt install nginx-light"
        )
    return found


def raise_file_limit() -> int:
    """Let this process and its children open as many files as they may, and say how many."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    return most


def most_connections(file_limit: int) -> int:
    """Return how many devices nginx can serve at one moment."""
    return file_limit // _FILES_A_CONNECTION


def configure_proxy(
    folder: ServerFolder, deployment: Deployment, *, superlink: str, desk: str, file_limit: int
) -> None:
    """Write nginx's configuration, and the files that it serves whether or not a run is on."""
    (folder.secrets / "proxy").mkdir(exist_ok=True)
    folder.served_files.mkdir(0o700, parents=True, exist_ok=True)
    served = folder.served_files.parent
    replace_file(served / "invitation.json", folder.invitation.read_bytes(), secret=True)
    shutil.rmtree(served / "page", ignore_errors=True)
    if page_host(folder) == "server":
        (served / "page").mkdir()
        for name, content in page_content(folder.helper()).items():
            (served / "page" / name).write_bytes(content)
    values = {
        "LISTEN": deployment.at(deployment.listen),
        "SUPERLINK": superlink,
        "DESK": desk,
        "FILES": str(file_limit),
        "CONNECTIONS": str(file_limit),
        # Started by root, nginx would otherwise become an account that cannot enter the secrets.
        "USER": "user root;" if os.geteuid() == 0 else "",
        "START": uuid.uuid4().hex,
        "PAGE_SERVER": _page_server(folder, deployment),
        "PAGE_HEADERS": _added(page_headers()),
        "CROSS_ORIGIN": _added(_cross_origin_headers(folder)),
    }
    for name in ("nginx.conf", "routes.conf"):
        config = files("fedpriv.deploy.server").joinpath(name).read_text()
        for placeholder, value in values.items():
            config = config.replace(f"@{placeholder}@", value)
        replace_file(folder.secrets / name, config.encode(), secret=True)


def page_host(folder: ServerFolder) -> Literal["server", "helper"] | None:
    """Return who gives browsers the page's code. With a helper, the server does only if asked."""
    if (page := folder.page()) is None:
        return "server" if folder.helper() is None else None
    return "server" if page.other_origin is None else "helper"


def _cross_origin_headers(folder: ServerFolder) -> dict[str, str]:
    """Return what lets a page that the helper hosts make a device's requests."""
    if (page := folder.page()) is None or page.other_origin is None:
        return {}
    return {
        "Access-Control-Allow-Origin": page.other_origin,
        "Access-Control-Allow-Headers": "*",
        "Access-Control-Expose-Headers": "date, fedpriv-start",
        "Access-Control-Max-Age": "7200",
    }


def _added(headers: dict[str, str]) -> str:
    return " ".join(f'add_header {name} "{value}" always;' for name, value in headers.items())


def _page_server(folder: ServerFolder, deployment: Deployment) -> str:
    if (page := folder.page()) is None:
        return ""
    if page.certificate is None or page.key is None:  # browsers trust their own machine without TLS
        return f"server {{ listen 127.0.0.1:{page.port}; include routes.conf; }}"
    for name, source in (("page.crt", page.certificate), ("page.key", page.key)):
        try:
            replace_file(folder.secrets / name, Path(source).read_bytes(), secret=True)
        except OSError as error:
            raise InputError(
                f"Cannot read {source}: {error.strerror}. Restore it, or give another with "
                "'fedpriv deploy page'."
            ) from None
    listen = Deployment(page.host, page.port, deployment.listen).at(deployment.listen)
    tls = "ssl_certificate page.crt; ssl_certificate_key page.key;"
    return f"server {{ listen {listen} ssl backlog=4096; {tls} include routes.conf; }}"
