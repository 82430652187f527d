"""A mask's seed on its way to the helper: bound to one mechanism, one step and one device.

It is sealed with HPKE's base mode (RFC 9180), and signed with ECDSA. Every field has a fixed width.
"""

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from fedpriv.privacy.secure_aggregation.description import Description, RefusedError

HELPER_CURVE, DEVICE_CURVE = ec.SECP256R1(), ec.SECP384R1()
SEED_BYTES = 32
_CIPHERTEXT_BYTES = 65 + SEED_BYTES + 16  # HPKE's encapsulated key, the seed, and GCM's tag
_HALF_SIGNATURE = 48  # r and s stand side by side, as WebCrypto writes them
SEALED_BYTES = _CIPHERTEXT_BYTES + 2 * _HALF_SIGNATURE
KEY_BYTES = 97

_SUITE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_ECDSA = ec.ECDSA(hashes.SHA256())
_INFO_LABEL, _SIGNATURE_LABEL = b"fedpriv seed 1\0\0", b"fedpriv upload 1"


def key_bytes(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return a public key's one canonical spelling: its uncompressed point."""
    form = serialization.PublicFormat.UncompressedPoint
    return key.public_bytes(serialization.Encoding.X962, form)


def seal(
    seed: bytes,
    description: Description,
    step: int,
    helper: ec.EllipticCurvePublicKey,
    device: ec.EllipticCurvePrivateKey,
) -> bytes:
    """Return the seed encrypted to the helper, followed by the device's signature."""
    info = _info(description, step, key_bytes(device.public_key()))
    ciphertext = _SUITE.encrypt(seed, helper, info)
    r, s = utils.decode_dss_signature(device.sign(_SIGNATURE_LABEL + info + ciphertext, _ECDSA))
    return ciphertext + r.to_bytes(_HALF_SIGNATURE) + s.to_bytes(_HALF_SIGNATURE)


def unseal(
    sealed: bytes,
    description: Description,
    step: int,
    helper: ec.EllipticCurvePrivateKey,
    device: bytes,
) -> bytes:
    """Return the seed, or raise `RefusedError`.

    Guarantees: the holder of the key whose canonical spelling is `device` made it for this step of
    this mechanism. So records that are indexed by `device` count every use of that key's seeds.
    """
    if (len(sealed), len(device)) != (SEALED_BYTES, KEY_BYTES):
        raise RefusedError("A sealed seed or its key has the wrong length.")
    ciphertext, signature = sealed[:_CIPHERTEXT_BYTES], sealed[_CIPHERTEXT_BYTES:]
    r, s = map(int.from_bytes, (signature[:_HALF_SIGNATURE], signature[_HALF_SIGNATURE:]))
    try:
        signer = ec.EllipticCurvePublicKey.from_encoded_point(DEVICE_CURVE, device)
        info = _info(description, step, key_bytes(signer))
        signer.verify(
            utils.encode_dss_signature(r, s), _SIGNATURE_LABEL + info + ciphertext, _ECDSA
        )
        if key_bytes(signer) == device:
            return _SUITE.decrypt(ciphertext, helper, info)
    except (ValueError, InvalidSignature, InvalidTag):
        pass
    raise RefusedError("That seed is not this device's, for this step of this mechanism.")


def _info(description: Description, step: int, device: bytes) -> bytes:
    return _INFO_LABEL + description.digest + step.to_bytes(8, "little") + device
