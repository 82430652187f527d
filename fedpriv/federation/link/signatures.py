"""The three headers with which Flower's nodes sign a request. fedpriv's own routes use them too."""

import time
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives import asymmetric


def public_pem(key: EllipticCurvePrivateKey) -> bytes:
    """Return the bytes by which Flower knows a node."""
    return asymmetric.public_key_to_bytes(key.public_key())


def signed_headers(key: EllipticCurvePrivateKey, now: float) -> dict[str, str]:
    """Return the headers for a request at this time of the server's."""
    timestamp = datetime.fromtimestamp(now, UTC).isoformat()
    signature = asymmetric.sign_message(key, timestamp.encode())
    return {
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public_pem(key)).decode(),
        TIMESTAMP_HEADER: timestamp,
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
    }


def signer_of(headers: Mapping[str, str]) -> bytes | None:
    """Return the public key that has signed a recent time, or None."""
    try:
        key, signature = (
            b64decode(headers[name], validate=True)
            for name in (FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER)
        )
        timestamp = headers[TIMESTAMP_HEADER]
        age = time.time() - datetime.fromisoformat(timestamp).timestamp()
        is_recent = -SYSTEM_TIME_TOLERANCE < age < TIMESTAMP_TOLERANCE
        signer = asymmetric.bytes_to_public_key(key)
        if is_recent and asymmetric.verify_signature(signer, timestamp.encode(), signature):
            return key
    except (KeyError, ValueError, TypeError, OverflowError, UnsupportedAlgorithm):
        pass
    return None
