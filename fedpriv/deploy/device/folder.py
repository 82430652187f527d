"""A device's folder: its key, its invitation and its own record of taking part."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from fedpriv.deploy import certificates
from fedpriv.deploy.device.journal import Journal
from fedpriv.deploy.helper.card import HelperCard
from fedpriv.deploy.new_folder import create_folder
from fedpriv.deploy.server.folder import Invitation, read_invitation
from fedpriv.deploy.services import Service
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.privacy.blt import Limits
from fedpriv.runs.store.documents import read_document, write_document


@dataclass(frozen=True)
class _Servers(Invitation):
    """A device's server.json, which becomes version 2 when it gains a helper.

    So the helper cannot be lost without the server, and a release that would send an update
    without a mask refuses the folder.
    """

    VERSION: ClassVar[int] = 2
    helper: HelperCard | None = None


@dataclass
class Turns:
    """The steps of one DP-FTRL mechanism that this device took part in, and its limits."""

    limits: Limits
    steps: list[int]
    fingerprint: str = ""  # of the last step's question and answer


@dataclass
class Participation:
    """By the mechanism's id."""

    FORMAT: ClassVar[str] = "fedpriv-participation"
    mechanisms: dict[str, Turns] = field(default_factory=dict)


class DeviceFolder:
    """The files of one device. docs/deploy.md describes them."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.index = self.path / "server.json"
        self.public_key = self.path / "device.pub"
        self.secrets = self.path / "secrets"
        self.key = self.secrets / "device.key"
        self.device = Service(self.secrets, "device")
        self.journal = Journal(self.path / "policy.json", self.secrets / "sent.json")
        self._participation = self.secrets / "participation.json"

    def create(self, invitation_file: Path) -> None:
        """Make this device's key, which never needs to leave the folder."""
        self.create_for(read_invitation(invitation_file))

    def create_for(self, invitation: Invitation) -> None:
        """Do the same, for a server that is known already."""
        create_folder(self.path)
        replace_file(self.key, certificates.new_device_key(), secret=True)
        line = certificates.spell_public_key(self.private_key().public_key())
        replace_file(self.public_key, f"{line}\n".encode())
        write_document(self._participation, Participation(), secret=True)
        write_document(self.index, invitation)

    def read(self) -> Invitation:
        """Return the server's address and certificate, refusing a folder that is no device's."""
        servers = self._servers()
        return Invitation(servers.address, servers.authority)

    def helper(self) -> HelperCard | None:
        """Return the helper that this device seals its seeds to, if it has been given one."""
        return self._servers().helper

    def use_helper(self, card: HelperCard) -> None:
        """Send only masked updates from now on. Nothing takes that back."""
        server = self.read()
        with self.device.claimed():  # a running device would go on as it began
            write_document(self.index, _Servers(server.address, server.authority, card))

    def _servers(self) -> _Servers:
        return read_document(self.index, _Servers, "Give the folder of 'fedpriv deploy join'.")

    def private_key(self) -> EllipticCurvePrivateKey:
        """Return the key that signs this device's requests."""
        try:
            key = load_ssh_private_key(self.key.read_bytes(), None)
        except (OSError, ValueError):
            key = None
        if not isinstance(key, EllipticCurvePrivateKey):
            raise InputError(f"{self.key} is missing or damaged; join anew, in a new folder.")
        return key

    def admit(self, ftrl: dict[str, Any], fingerprint: str = "") -> None:
        """Durably record a step of DP-FTRL, or raise if it would break the limits first stated.

        A server asks again after a lost connection. Then only the same answer to the same question
        may be sent, which tells it nothing new.
        """
        record = read_document(self._participation, Participation, "Restore it from a copy.")
        limits = Limits(**{name: ftrl[name] for name in ("min_separation", "max_participations")})
        turns = record.mechanisms.setdefault(str(ftrl["id"]), Turns(limits, []))
        step = int(ftrl["step"])
        gap = step - max(turns.steps, default=0)
        if turns.steps and gap == 0:
            if fingerprint != turns.fingerprint:
                raise InputError("This step of DP-FTRL has had its answer, and gets no other.")
            return
        if not turns.limits.allow(np.array(len(turns.steps)), np.array(gap)):
            raise InputError("Taking part now would break DP-FTRL's limits.")
        turns.steps.append(step)
        turns.fingerprint = fingerprint
        write_document(self._participation, record, secret=True)
