"""helper.json: what a helper's operator gives to the server and, by another way, to each device."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fedpriv.accounting.cap import Cap
from fedpriv.data.encoding import read_unicode
from fedpriv.deploy.addresses import require_host_and_port
from fedpriv.errors import InputError
from fedpriv.privacy.secure_aggregation.sealing import HELPER_CURVE, key_bytes
from fedpriv.runs.store.documents import parse_document
from fedpriv.runs.store.manifest import HelperFacts

_LARGEST_CARD = 20_000  # bytes


@dataclass(frozen=True, kw_only=True)
class HelperCard:
    """It is no secret, but whoever can swap a device's copy for their own can read its updates."""

    FORMAT: ClassVar[str] = "fedpriv-helper"
    address: str  # where the server connects; no device does
    authority: str  # the certificate that the server trusts there
    public_key: str  # to which devices seal their seeds, in hexadecimal
    epsilon: float  # the cap on everything that is ever answered with that key
    delta: float

    def __post_init__(self) -> None:
        require_host_and_port(self.address)
        x509.load_pem_x509_certificate(self.authority.encode())
        Cap(self.epsilon, self.delta)
        if key_bytes(self.key).hex() != self.public_key:
            raise ValueError("the key is not in its canonical spelling")

    @property
    def key(self) -> ec.EllipticCurvePublicKey:
        """The public key."""
        point = bytes.fromhex(self.public_key)
        return ec.EllipticCurvePublicKey.from_encoded_point(HELPER_CURVE, point)

    @property
    def cap(self) -> Cap:
        """The cap."""
        return Cap(self.epsilon, self.delta)

    @property
    def fingerprint(self) -> str:
        """A hash of the key and the cap, which people can compare."""
        named = bytes.fromhex(self.public_key) + struct.pack("<dd", self.epsilon, self.delta)
        return hashlib.sha256(named).hexdigest()[:32]

    def facts(self) -> HelperFacts:
        """Return what a run records of its helper."""
        cap = {"epsilon": self.epsilon, "delta": self.delta}
        return HelperFacts(address=self.address, fingerprint=self.fingerprint, **cap)

    def __str__(self) -> str:
        return f"{self.address}, fingerprint {self.fingerprint}, capped at {self.cap}"


def read_card(path: Path) -> HelperCard:
    """Read a helper.json, refusing any other file."""
    remedy = "Give the helper.json that 'fedpriv deploy helper init' wrote."
    try:
        return parse_document(read_unicode(path, _LARGEST_CARD), path, HelperCard, remedy)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from None
