"""The helper's folder: its keys, its policy and its capped ledger."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from cryptography.hazmat.primitives.asymmetric import ec

from fedpriv.accounting.cap import Cap
from fedpriv.accounting.ledger import Ledger
from fedpriv.deploy import certificates
from fedpriv.deploy.addresses import Deployment, Page
from fedpriv.deploy.helper.card import HelperCard, read_card
from fedpriv.deploy.new_folder import create_folder
from fedpriv.deploy.server.folder import Invitation
from fedpriv.deploy.services import Service
from fedpriv.durable import replace_file
from fedpriv.errors import InputError, require_count, require_number
from fedpriv.privacy.secure_aggregation.description import MOST_COORDINATES
from fedpriv.privacy.secure_aggregation.sealing import key_bytes
from fedpriv.runs.store.documents import read_document, write_document

_START_OVER = (
    "Never restore a helper's files from a backup. Run 'fedpriv deploy helper destroy', and set up "
    "a new helper."
)


@dataclass(frozen=True, kw_only=True)
class HelperSetup:
    """Where the helper listens, and the one server that it answers."""

    FORMAT: ClassVar[str] = "fedpriv-helper-setup"
    place: Deployment
    server: Invitation


@dataclass(frozen=True, kw_only=True)
class HelperPolicy:
    """What the helper asks of each new run, besides that it fits under the cap."""

    FORMAT: ClassVar[str] = "fedpriv-helper-policy"
    largest_epsilon: float | None = None  # at the cap's δ
    most_parameters: int = 5_000_000

    def __post_init__(self) -> None:
        if self.largest_epsilon is not None:
            require_number("largest_epsilon", self.largest_epsilon)
        require_count("most_parameters", self.most_parameters)
        require_number("most_parameters", self.most_parameters, most=MOST_COORDINATES - 1)


@dataclass(frozen=True)
class _Count:
    """Kept apart from the ledger, so that an older copy of that shows."""

    FORMAT: ClassVar[str] = "fedpriv-helper-count"
    charges: int


class HelperFolder:
    """The files of one helper. docs/secure-aggregation.md describes them."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.index = self.path / "setup.json"
        self.card_file = self.path / "helper.json"
        self.policy_file = self.path / "policy.json"
        self.page_file = self.path / "page.json"
        self.ledger_file = self.path / "ledger.jsonl"
        self.secrets = self.path / "secrets"
        self.certificate, self.tls_key = self.secrets / "tls.crt", self.secrets / "tls.key"
        self.mechanisms = self.secrets / "mechanisms"
        self.helper = Service(self.secrets, "helper", "fedpriv deploy helper stop")
        self._key, self._count = self.secrets / "helper.key", self.secrets / "count.json"

    def create(self, place: Deployment, server: Invitation, cap: Cap) -> None:
        """Make the keys, and the one ledger that they will ever have."""
        create_folder(self.path)
        self.mechanisms.mkdir(0o700)
        authority_key, tls_key = certificates.new_key(), certificates.new_key()
        certificate = certificates.server_certificate(tls_key, authority_key, place.host)
        replace_file(self.tls_key, tls_key, secret=True)
        replace_file(self.certificate, certificate, secret=True)
        replace_file(self._key, certificates.new_key(), secret=True)
        Ledger(self.ledger_file, cap=(cap.epsilon, cap.delta))
        self.note_charges(0)
        card = HelperCard(
            address=place.at(place.host),
            authority=certificates.authority_certificate(authority_key).decode(),
            public_key=key_bytes(self.private_key().public_key()).hex(),
            epsilon=cap.epsilon,
            delta=cap.delta,
        )
        write_document(self.card_file, card)
        write_document(self.policy_file, HelperPolicy())
        write_document(self.index, HelperSetup(place=place, server=server))

    def read(self) -> HelperSetup:
        """Return the addresses, refusing a folder that is no helper's."""
        remedy = "Give the folder of 'fedpriv deploy helper init'."
        return read_document(self.index, HelperSetup, remedy)

    def card(self) -> HelperCard:
        """Return what the helper has told the server and the devices."""
        return read_card(self.card_file)

    def policy(self) -> HelperPolicy:
        """Return the operator's limits."""
        remedy = "Write it anew with 'fedpriv deploy helper policy --clear'."
        return read_document(self.policy_file, HelperPolicy, remedy)

    def page(self) -> Page | None:
        """Return where the helper hosts the page, if it does."""
        if not self.page_file.exists():
            return None
        remedy = "Write it again with 'fedpriv deploy helper page'."
        return read_document(self.page_file, Page, remedy)

    def has_key(self) -> bool:
        """Say whether the key has not been destroyed."""
        return self._key.exists()

    def private_key(self) -> ec.EllipticCurvePrivateKey:
        """Return the key that opens the devices' seeds."""
        try:
            return certificates.load_key(self._key.read_bytes())
        except (OSError, ValueError):
            raise InputError(
                f"{self._key} is destroyed or damaged; set up a new helper, in a new folder."
            ) from None

    def ledger(self) -> Ledger:
        """Return the ledger, refusing one that may have forgotten an answer."""
        if not (self.ledger_file.exists() or self.has_key()):
            raise InputError(f"{self.path} is destroyed, and its ledger lost; delete the folder.")
        if not self.ledger_file.exists():
            raise InputError(f"{self.ledger_file} is lost, so its cap cannot hold. {_START_OVER}")
        try:
            ledger = Ledger(self.ledger_file)
        except InputError:  # whose remedy is a backup
            raise InputError(
                f"{self.ledger_file} is damaged, or from a later fedpriv. {_START_OVER}"
            ) from None
        noted = read_document(self._count, _Count, _START_OVER).charges
        if ledger.cap != self.card().cap or len(ledger) < noted:
            raise InputError(
                f"{self.ledger_file} is an older copy or another ledger, so the cap that devices "
                f"were told cannot hold. {_START_OVER}"
            )
        return ledger

    def note_charges(self, count: int) -> None:
        """Record how long the ledger has been."""
        write_document(self._count, _Count(count), secret=True)

    def destroy(self) -> None:
        """Delete the keys and the noise of every mechanism. The ledger stays, for its statement."""
        for key in (self._key, self.tls_key):
            key.unlink(missing_ok=True)
        shutil.rmtree(self.mechanisms, ignore_errors=True)
