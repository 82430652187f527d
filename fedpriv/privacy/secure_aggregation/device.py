"""The device's part: from a clipped update to a masked upload.

clients/web/src/device/masking.ts is its twin.
"""

import os
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from numpy.typing import NDArray

from fedpriv.privacy.secure_aggregation.description import Description
from fedpriv.privacy.secure_aggregation.ring import WORD, mask_of
from fedpriv.privacy.secure_aggregation.sealing import SEED_BYTES, seal


@dataclass(frozen=True)
class Upload:
    """All that a device sends. Its size follows from the description alone."""

    masked: bytes  # for the server
    sealed: bytes  # which the server forwards to the helper


def masked_upload(
    vector: NDArray[np.float64] | None,
    description: Description,
    step: int,
    helper: ec.EllipticCurvePublicKey,
    device: ec.EllipticCurvePrivateKey,
) -> Upload:
    """Mask a vector that is given in clip norms, or zeros in the place of an unusable one.

    Guarantees: whatever `vector` holds, the integers under the mask have the description's length
    and a norm of at most its scale. The seed is fresh, and only the helper can read it.
    """
    seed = os.urandom(SEED_BYTES)
    masked = to_integers(vector, description).astype(WORD) + mask_of(seed, description.length)
    return Upload(masked.tobytes(), seal(seed, description, step, helper, device))


def to_integers(vector: NDArray[np.float64] | None, description: Description) -> NDArray[np.int64]:
    """Scale, truncate towards zero, and check the norm in integers. Any failure gives zeros."""
    if vector is None or vector.shape != (description.length,) or not (abs(vector) <= 1).all():
        vector = np.zeros(description.length)  # which then takes as long as any other
    whole = np.trunc(vector * description.scale).astype(np.int64)
    # Each square is at most 2^60. Their upper and lower halves add up without an overflow.
    upper, lower = np.divmod(whole * whole, 2**32)
    if int(upper.sum()) * 2**32 + int(lower.sum()) > description.scale**2:
        return np.zeros_like(whole)
    return whole
