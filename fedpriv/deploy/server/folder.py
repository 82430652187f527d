"""The server's folder: its address, its certificates and its roster of devices."""

import ssl
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from filelock import FileLock

from fedpriv.data.holdout import user_key
from fedpriv.deploy import certificates
from fedpriv.deploy.addresses import Deployment, Page, require_host_and_port
from fedpriv.deploy.helper.card import HelperCard, read_card
from fedpriv.deploy.new_folder import create_folder
from fedpriv.deploy.services import Service
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.store.documents import read_document, write_document


@dataclass(frozen=True)
class Invitation:
    """What a device needs in order to find and to recognise the server. It is no secret."""

    FORMAT: ClassVar[str] = "fedpriv-invitation"
    address: str
    authority: str

    def __post_init__(self) -> None:
        require_host_and_port(self.address)


def read_invitation(path: Path) -> Invitation:
    """Read a server's invitation.json, refusing any other file."""
    remedy = "Give the invitation.json in the server's folder."
    invitation = read_document(path, Invitation, remedy)
    try:
        ssl.create_default_context(cadata=invitation.authority or "none")
    except (ssl.SSLError, TypeError):
        raise InputError(f"{path} has a damaged certificate. {remedy}") from None
    return invitation


@dataclass
class Roster:
    """The population: one public key for each person's name."""

    FORMAT: ClassVar[str] = "fedpriv-roster"
    devices: dict[str, str] = field(default_factory=dict)
    revoked: list[str] = field(default_factory=list)  # keys
    former: list[str] = field(default_factory=list)  # the names of revoked keys

    def enrol(self, name: str, public_key: str) -> None:
        """Add a device, unless its name or its key has been used."""
        self.enrol_all([(name, public_key)])

    def enrol_all(self, devices: Iterable[tuple[str, str]]) -> None:
        """Add each (name, key) in turn, or raise at the first that cannot be."""
        spellings, revoked = self._spellings(), set(self.revoked)
        holders = {key: name for name, key in self.devices.items()}
        for given, key in devices:
            name = _distinct(given, spellings)
            if (holder := holders.setdefault(key, name)) != name:
                raise InputError(
                    f"The key of {name!r} is enrolled as {holder!r}; one device is one user."
                )
            if key in revoked:
                raise InputError(
                    f"The key of {name!r} was revoked. Let the device join anew, in a new folder."
                )
            if self.devices.setdefault(name, key) != key:
                raise InputError(
                    f"{name!r} has another key; revoke that first, or choose another name."
                )

    def free_names(self, names: Iterable[str]) -> list[str]:
        """Return the names as they would be enrolled, refusing any that cannot be."""
        spellings = self._spellings()
        cleaned = [_distinct(name, spellings) for name in names]
        for name in filter(self.devices.__contains__, cleaned):
            raise InputError(f"{name!r} is enrolled already; revoke their device first.")
        return cleaned

    def _spellings(self) -> defaultdict[str, list[str]]:
        spellings = defaultdict(list)
        for name in (*self.devices, *self.former):
            spellings[folded(name)].append(name)
        return spellings

    def revoke(self, name: str) -> None:
        """Remove a device for good. Its name may return with a new key, as the same user."""
        if _clean(name) not in self.devices:
            raise InputError(f"No device is enrolled as {name!r}; see 'fedpriv deploy status'.")
        self.revoked.append(self.devices.pop(_clean(name)))
        self.former.append(_clean(name))

    def lookalikes(self) -> list[str]:
        """Return names that differ only in case or spaces, which old rosters may have."""
        spellings = Counter(map(folded, self.devices))
        return [name for name in self.devices if spellings[folded(name)] > 1]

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
        self._authority_key = self.secrets / "ca.key"
        self._helper_card = self.path / "helper.json"
        self.client_certificate = self.secrets / "to-helper.crt"
        self.client_key = self.secrets / "to-helper.key"
        self.server, self.run = Service(self.secrets, "server"), Service(self.secrets, "run")
        self._roster = self.secrets / "roster.json"
        self.page_file = self.path / "page.json"
        self.invitations = self.secrets / "invitations.json"
        self.notice = self.secrets / "served" / "notice.json"
        self.served_files = self.secrets / "served" / "files"
        self._node_keys: tuple[object, dict[int, bytes]] = (None, {})

    def create(self, host: str, port: int, listen: str | None) -> None:
        """Make the authority and the server's certificate, and an empty roster."""
        deployment = Deployment.as_given(host, port, listen)
        host = deployment.host
        create_folder(self.path)
        authority_key, key = certificates.new_key(), certificates.new_key()
        authority = certificates.authority_certificate(authority_key)
        for path, content in {
            self._authority_key: authority_key,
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
        if (stamp := self.roster_stamp()) != self._node_keys[0]:
            self._node_keys = (stamp, self.roster().node_keys())
        return self._node_keys[1]

    def roster_stamp(self) -> object:
        """Return a value that changes with the roster's file. Every enrolment changes its size."""
        status = self._roster.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def runs_earlier_release(self) -> bool:
        """Say whether a server is running that was started before an upgrade to this release."""
        state = self.server.state() or {}
        return bool(state.get("ready")) and "desk" not in state

    def page(self) -> Page | None:
        """Return the address for browsers, if the operator has set one."""
        if not self.page_file.exists():
            return None
        return read_document(self.page_file, Page, "Write it again with 'fedpriv deploy page'.")

    def page_address(self) -> str:
        """Return the address that invitation links open."""
        deployment, page = self.read(), self.page()
        if page is None:
            return f"https://{deployment.at(deployment.host)}/"
        return page.address if page.other_origin is None else f"{page.other_origin}/"

    def helper(self) -> HelperCard | None:
        """Return the helper that every new run aggregates with, if there is one."""
        return read_card(self._helper_card) if self._helper_card.exists() else None

    def awaits_restart(self) -> bool:
        """Say whether a server is running that was started with another helper, or without one."""
        state, helper = self.server.state() or {}, self.helper()
        return bool(state.get("ready")) and state.get("helper") != (helper and helper.fingerprint)

    def use_helper(self, card: HelperCard) -> None:
        """Store a helper's card, and make the certificate by which it knows this server."""
        self.read()
        key = certificates.new_key()
        certificate = certificates.client_certificate(key, self._authority_key.read_bytes())
        replace_file(self.client_key, key, secret=True)
        replace_file(self.client_certificate, certificate, secret=True)
        write_document(self._helper_card, card)

    @contextmanager
    def changing_roster(self) -> Iterator[Roster]:
        """Yield the roster under a lock, and store it afterwards."""
        self.read()
        with FileLock(self.secrets / ".roster.lock", mode=0o600):
            roster = self.roster()
            yield roster
            write_document(self._roster, roster, secret=True)


def _distinct(given: str, spellings: defaultdict[str, list[str]]) -> str:
    """Return a name in its stored form and note it, refusing another spelling of a known one."""
    name = _clean(given)
    alike = spellings[folded(name)]
    if alike and name not in alike:
        raise InputError(
            f"{name!r} would be a second user beside {alike[0]!r}. For the same person use "
            f"{alike[0]!r}; another's name must differ in more than case or spaces."
        )
    alike.append(name)
    return name


def _clean(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    if not name or not name.isprintable():
        raise InputError(f"The name {name!r} is empty or has control characters; give another.")
    return name


def folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
