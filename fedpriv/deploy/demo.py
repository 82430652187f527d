"""A whole deployment on loopback, with real processes, certificates and the proxy."""

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedpriv.data.holdout import user_key
from fedpriv.data.sources import read_chitchat
from fedpriv.deploy.browsers import set_page
from fedpriv.deploy.certificates import read_public_key
from fedpriv.deploy.device_folder import DeviceFolder
from fedpriv.deploy.proxy import find_nginx
from fedpriv.deploy.server import health_of
from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.deploy.services import ending, free_port
from fedpriv.errors import require_number

_MOST_DEVICES = 100  # each is a process


@contextmanager
def demo_deployment(
    count: int, say: Callable[[str], None], hooks: Mapping[str, str], *, browser: bool = False
) -> Iterator[tuple[ServerFolder, list[DeviceFolder]]]:
    """Run a server and devices for the block, and then remove them with all their files."""
    require_number("devices", count, most=_MOST_DEVICES)
    find_nginx()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedpriv")))
        server = ServerFolder(root / "server")
        server.create("127.0.0.1", free_port(), None)
        if browser:
            set_page(server, "localhost", free_port(), None, None)
        devices = [DeviceFolder(root / f"device-{number + 1}") for number in range(count)]
        texts = _texts(count)
        for device, user in zip(devices, texts, strict=True):
            device.create(server.invitation)
            with server.changing_roster() as roster:
                roster.enrol(user, read_public_key(device.public_key))
        say(f"Made a certificate authority, and enrolled {count} devices with keys of their own.")
        hook_flags = [f"--{name.replace('_', '-')}={value}" for name, value in hooks.items()]
        services = [(server.server, ["server", str(server.path)])]
        for device, text in zip(devices, texts.values(), strict=True):
            (device.path / "messages.txt").write_text(text, "utf-8", "replace")
            data = f"--data={device.path / 'messages.txt'}"
            services.append((device.device, ["device", str(device.path), data, *hook_flags]))
        started = [
            stack.enter_context(ending(service.launch(["deploy", *arguments], detached=False)))
            for service, arguments in services
        ]
        while not _all_online(server, devices):
            for (service, _), process in zip(services, started, strict=True):
                service.await_ready(process)  # which raises if it has ended
            time.sleep(0.2)
        say(f"The server is behind nginx at {server.read().at('127.0.0.1')}, over TLS.")
        yield server, devices
        for process in started[1:]:
            process.terminate()  # all at once, while they can still take leave of the server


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
