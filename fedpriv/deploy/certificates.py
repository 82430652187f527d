"""The deployment's certificate authority, its server's certificate and its devices' keys."""

import ipaddress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedpriv.data.encoding import read_unicode
from fedpriv.errors import InputError

_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedpriv deployment")])
_SERVER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedpriv server")])
_VALIDITY = timedelta(days=3650)


def new_device_key() -> bytes:
    """Return a P-384 private key, as Flower's nodes have."""
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())


def new_key() -> bytes:
    """Return a P-256 private key, with which TLS is quick. A helper opens seeds with one too."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())


def authority_certificate(key: bytes) -> bytes:
    """Return the self-signed certificate that devices trust."""
    signing = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return _issue(_AUTHORITY, key, key, [x509.BasicConstraints(ca=True, path_length=0), signing])


def server_certificate(key: bytes, authority_key: bytes, host: str) -> bytes:
    """Return a certificate for the host, and for the loopback hop behind the proxy."""
    names = x509.SubjectAlternativeName(map(_name, dict.fromkeys([host, "localhost", "127.0.0.1"])))
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _issue(_SERVER, key, authority_key, [x509.BasicConstraints(False, None), names, usage])


def client_certificate(key: bytes, authority_key: bytes) -> bytes:
    """Return the certificate with which the server connects to its helper."""
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    return _issue(_SERVER, key, authority_key, [x509.BasicConstraints(False, None), usage])


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    """Return what `new_key` wrote, or raise ValueError."""
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not a key that fedpriv made")
    return key


def load_public_key(pem: bytes) -> ec.EllipticCurvePublicKey:
    """Return what `as_pem` wrote, or raise ValueError."""
    key = serialization.load_pem_public_key(pem)
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not a device's key")
    return key


def read_public_key(path: Path) -> str:
    """Read a device's public key as a canonical OpenSSH line, refusing any other file."""
    try:
        text = read_unicode(path, 10_000).strip()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a device.pub.") from None
    if "PRIVATE KEY" in text:
        raise InputError(
            f"{path} is a private key, which must stay on its device; give device.pub."
        )
    try:
        key = serialization.load_ssh_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not a device.pub, which 'fedpriv deploy join' writes.")
    return spell_public_key(key)


def spell_public_key(key: ec.EllipticCurvePublicKey) -> str:
    """Return a key as one line in OpenSSH's format."""
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


@lru_cache(maxsize=2**17)
def as_pem(public_key: str) -> bytes:
    """Convert an OpenSSH public key to PEM, by which Flower identifies a node."""
    key = serialization.load_ssh_public_key(public_key.encode())
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


@lru_cache(maxsize=2**12)
def from_pem(pem: bytes) -> str | None:
    """Return the key that `as_pem` turns into exactly these bytes, or None if there is none."""
    try:
        line = spell_public_key(load_public_key(pem))
    except (ValueError, UnsupportedAlgorithm):
        return None
    return line if as_pem(line) == pem else None


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _issue(
    subject: x509.Name, key: bytes, authority_key: bytes, extensions: list[x509.ExtensionType]
) -> bytes:
    own, signer = load_key(key), load_key(authority_key)
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        _AUTHORITY,
        subject,
        own.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),  # for devices whose clocks are behind
        now + _VALIDITY,
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(own.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    for extension in (*extensions, *identifiers):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)
