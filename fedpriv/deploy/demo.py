"""A whole deployment on loopback, with real processes, certificates and the proxy."""

import math
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.accounting.accountants import default_delta
from fedpriv.accounting.cap import Cap
from fedpriv.accounting.planning import plan
from fedpriv.data.holdout import user_key
from fedpriv.data.sources import read_chitchat
from fedpriv.deploy.addresses import Deployment, Page
from fedpriv.deploy.browsers import set_page
from fedpriv.deploy.certificates import read_public_key
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.helper.folder import HelperFolder
from fedpriv.deploy.page_files import require_page
from fedpriv.deploy.server.folder import ServerFolder, read_invitation
from fedpriv.deploy.server.proxy import find_nginx
from fedpriv.deploy.server.service import health_of
from fedpriv.deploy.services import ending, free_port
from fedpriv.errors import require_number
from fedpriv.privacy.registry import WITH_HELPER
from fedpriv.runs.store.documents import write_document

_MOST_DEVICES = 100  # each is a process


@dataclass(frozen=True)
class Demo:
    """The folders of what is running."""

    server: ServerFolder
    devices: list[DeviceFolder]
    helper: HelperFolder | None


def helper_cap(given: Mapping[str, Any], devices: int) -> Cap:
    """Return a cap with ample room for the one run that these settings describe."""
    delta, epsilon = given.get("delta") or default_delta(devices), given.get("epsilon", 8.0)
    if noise := given.get("noise_multiplier"):
        size = {"users_per_round": devices, "rounds": given["rounds"], "mechanism": WITH_HELPER}
        epsilon = plan(users=devices, noise_multiplier=noise, delta=delta, **size).epsilon
    return Cap(min(math.ceil(2 * epsilon + 1), 1e6), delta)


@contextmanager
def demo_deployment(
    count: int,
    say: Callable[[str], None],
    hooks: Mapping[str, str],
    *,
    browser: bool = False,
    helper_cap: Cap | None = None,
) -> Iterator[Demo]:
    """Run a server, devices and any helper for the block, and then remove all their files."""
    require_number("devices", count, most=_MOST_DEVICES)
    find_nginx()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedpriv")))
        server = ServerFolder(root / "server")
        server.create("127.0.0.1", free_port(), None)
        helper = None if helper_cap is None else _new_helper(root / "helper", server, helper_cap)
        if browser:
            _set_up_page(server, helper)
        devices = [DeviceFolder(root / f"device-{number + 1}") for number in range(count)]
        texts = _texts(count)
        for device, user in zip(devices, texts, strict=True):
            device.create(server.invitation)
            if helper is not None:
                device.use_helper(helper.card())
            with server.changing_roster() as roster:
                roster.enrol(user, read_public_key(device.public_key))
        say(f"Made a certificate authority, and enrolled {count} devices with keys of their own.")
        hook_flags = [f"--{name.replace('_', '-')}={value}" for name, value in hooks.items()]
        services = [(server.server, ["server", str(server.path)])]
        if helper is not None:
            services.append((helper.helper, ["helper", "run", str(helper.path)]))
        for device, text in zip(devices, texts.values(), strict=True):
            (device.path / "messages.txt").write_text(text, "utf-8", "replace")
            data = f"--data={device.path / 'messages.txt'}"
            services.append((device.device, ["device", str(device.path), data, *hook_flags]))
        started = [
            stack.enter_context(ending(service.launch(["deploy", *arguments], detached=False)))
            for service, arguments in services
        ]
        while True:
            for (service, _), process in zip(services, started, strict=True):
                service.await_ready(process)  # which raises if it has ended
            if _all_online(server, devices):
                break
            time.sleep(0.2)
        say(f"The server is behind nginx at {server.read().at('127.0.0.1')}, over TLS.")
        yield Demo(server, devices, helper)
        for process in started[1:]:
            process.terminate()  # all at once, while they can still take leave of the server


def _new_helper(path: Path, server: ServerFolder, cap: Cap) -> HelperFolder:
    helper, place = HelperFolder(path), Deployment.as_given("127.0.0.1", free_port(), None)
    helper.create(place, read_invitation(server.invitation), cap)
    server.use_helper(helper.card())
    return helper


def _set_up_page(server: ServerFolder, helper: HelperFolder | None) -> None:
    """Let the helper host the page if there is one, and else the server."""
    require_page()
    port, hosted_at = free_port(), None
    if helper is not None:
        page = Page(host="localhost", port=free_port(), other_origin=f"http://localhost:{port}")
        write_document(helper.page_file, page)
        hosted_at = page.address
    set_page(server, "localhost", port, None, None, hosted_at)


def _all_online(server: ServerFolder, devices: list[DeviceFolder]) -> bool:
    accepted = all((device.device.state() or {}).get("connected") for device in devices)
    return accepted and len(health_of(server).online) == len(devices)


def _texts(count: int) -> dict[str, str]:
    """Return some Chit-Chat users' messages, by ids that are far from held out or public."""
    messages: defaultdict[str, list[str]] = defaultdict(list)
    for user, text in read_chitchat(Counter()):
        messages[str(user)].append(str(text))
    talkative = [user for user, own in messages.items() if len(own) >= 200]
    talkative.sort(key=lambda user: abs(user_key(user) - 2**63))
    return {user: "\n".join(messages[user]) for user in talkative[:count]}
