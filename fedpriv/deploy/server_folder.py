"""The server's folder: its address, its certificates and its roster of devices."""

import ipaddress
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from filelock import FileLock

from fedpriv.data.holdout import user_key
from fedpriv.deploy import certificates
from fedpriv.deploy.new_folder import create_folder
from fedpriv.deploy.services import Service
from fedpriv.durable import replace_file
from fedpriv.errors import InputError, require_count, require_number
from fedpriv.runs.store.documents import read_document, write_document

_HOST_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,62})(\.[a-z0-9][a-z0-9-]{0,62})*")


@dataclass(frozen=True)
class Deployment:
    """Where devices find the server, and where its proxy listens."""

    FORMAT: ClassVar[str] = "fedpriv-deployment"
    host: str
    port: int
    listen: str

    def __post_init__(self) -> None:
        require_count("port", self.port)
        require_number("port", self.port, most=65535)
        if not (_is_address(self.host) or _HOST_NAME.fullmatch(self.host)):
            raise InputError(f"`host` is {self.host!r}; give a name or an IP address alone.")
        if not _is_address(self.listen):
            raise InputError(f"`listen` is {self.listen!r}; give an IP address, such as 0.0.0.0.")

    def at(self, host: str) -> str:
        """Return host:port, with an IPv6 address in brackets."""
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


@dataclass(frozen=True)
class Invitation:
    """What a device needs in order to find and to recognise the server. It is no secret."""

    FORMAT: ClassVar[str] = "fedpriv-invitation"
    address: str
    authority: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[][a-z0-9.:-]+:[0-9]{1,5}", self.address):
            raise ValueError("the address is not host:port")


@dataclass
class Roster:
    """The population: one public key for each person's name."""

    FORMAT: ClassVar[str] = "fedpriv-roster"
    devices: dict[str, str] = field(default_factory=dict)
    revoked: list[str] = field(default_factory=list)  # keys
    former: list[str] = field(default_factory=list)  # the names of revoked keys

    def enrol(self, name: str, public_key: str) -> None:
        """Add a device, unless its name or its key has been used."""
        name = _clean(name)
        alike = [other for other in (*self.devices, *self.former) if _fold(other) == _fold(name)]
        if alike and name not in alike:
            raise InputError(
                f"{name!r} would be a second user beside {alike[0]!r}. For the same person use "
                f"{alike[0]!r}; another's name must differ in more than case or spaces."
            )
        holder = next((other for other, key in self.devices.items() if key == public_key), name)
        if holder != name:
            raise InputError(f"That key is enrolled as {holder!r}; one device is one user.")
        if public_key in self.revoked:
            raise InputError("That key was revoked. Let the device join anew, in a new folder.")
        if self.devices.setdefault(name, public_key) != public_key:
            raise InputError(
                f"{name!r} has another key; revoke that first, or choose another name."
            )

    def revoke(self, name: str) -> None:
        """Remove a device for good. Its name may return with a new key, as the same user."""
        if _clean(name) not in self.devices:
            raise InputError(f"No device is enrolled as {name!r}; see 'fedpriv deploy status'.")
        self.revoked.append(self.devices.pop(_clean(name)))
        self.former.append(_clean(name))

    def lookalikes(self) -> list[str]:
        """Return names that differ only in case or spaces, which old rosters may have."""
        spellings = Counter(map(_fold, self.devices))
        return [name for name in self.devices if spellings[_fold(name)] > 1]

    def node_keys(self) -> dict[int, bytes]:
        """Return the public keys in PEM, keyed by the hash of each device's name."""
        return {user_key(name): certificates.as_pem(key) for name, key in self.devices.items()}


class ServerFolder:
    """The files of one deployment. docs/deploy.md describes them."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.index = self.path / "deployment.json"
        self.invitation = self.path / "invitation.json"
        self.secrets = self.path / "secrets"
        self.authority = self.secrets / "ca.crt"
        self.certificate = self.secrets / "server.crt"
        self.key = self.secrets / "server.key"
        self.server, self.run = Service(self.secrets, "server"), Service(self.secrets, "run")
        self._roster = self.secrets / "roster.json"
        self._node_keys: tuple[bytes, dict[int, bytes]] = (b"", {})

    def create(self, host: str, port: int, listen: str | None) -> None:
        """Make the authority and the server's certificate, and an empty roster."""
        host = host.strip().strip("[]").lower()
        everywhere = "::" if ":" in host else "0.0.0.0"
        local = {"localhost": "127.0.0.1", "127.0.0.1": host, "::1": host}
        deployment = Deployment(host, port, listen or local.get(host, everywhere))
        create_folder(self.path)
        authority_key, key = certificates.new_key(), certificates.new_key()
        authority = certificates.authority_certificate(authority_key)
        for path, content in {
            self.secrets / "ca.key": authority_key,
            self.authority: authority,
            self.key: key,
            self.certificate: certificates.server_certificate(key, authority_key, host),
        }.items():
            replace_file(path, content, secret=True)
        write_document(self._roster, Roster(), secret=True)
        write_document(self.invitation, Invitation(deployment.at(host), authority.decode()))
        write_document(self.index, deployment)

    def read(self) -> Deployment:
        """Return the server's addresses, refusing a folder that is no deployment."""
        return read_document(self.index, Deployment, "Give the folder of 'fedpriv deploy init'.")

    def roster(self) -> Roster:
        """Return the enrolled devices."""
        self.read()
        return read_document(self._roster, Roster, "Restore it from a copy.")

    def node_keys(self) -> dict[int, bytes]:
        """Return the current roster's `node_keys`, cached until its file changes."""
        if (content := self._roster.read_bytes()) != self._node_keys[0]:
            self._node_keys = (content, self.roster().node_keys())
        return self._node_keys[1]

    @contextmanager
    def changing_roster(self) -> Iterator[Roster]:
        """Yield the roster under a lock, and store it afterwards."""
        self.read()
        with FileLock(self.secrets / ".roster.lock", mode=0o600):
            roster = self.roster()
            yield roster
            write_document(self._roster, roster, secret=True)


def _clean(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    if not name or not name.isprintable():
        raise InputError(f"The name {name!r} is empty or has control characters; give another.")
    return name


def _fold(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text  # no IPv6 zone, such as %eth0
