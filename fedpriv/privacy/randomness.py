"""Random streams that nobody can predict without their key."""

import hashlib
import os
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


class Stream:
    """The AES-256 counter-mode keystream of one key, read as 64-bit words."""

    def __init__(self, key: bytes) -> None:
        # Imported here so that a host which only trains needs no `cryptography`.
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        # Every stream has a key of its own, so the counter may start at zero.
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> NDArray[np.uint64]:
        """Return the next `count` uniform words."""
        return np.frombuffer(self._cipher.update(bytes(8 * count)), dtype="<u8")

    def fork(self) -> "Stream":
        """Return an independent stream, keyed by this one's next 256 bits."""
        return Stream(self.words(4).tobytes())


def keyed_hash(key: NDArray[np.uint64], values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a word for each value. Without the 256-bit key they look independent and uniform."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    blocks = np.zeros((len(values), 2), "<u8")
    blocks[:, 0] = values
    # Each block is enciphered by itself, so a value's word depends on no other value.
    cipher = Cipher(algorithms.AES(key.astype("<u8").tobytes()), modes.ECB()).encryptor()
    return np.frombuffer(cipher.update(blocks.tobytes()), dtype="<u8")[::2]


@dataclass(frozen=True)
class Randomness:
    """The source of all streams: the operating system, or a seed for simulations."""

    seed: int | None = None

    def stream(self, purpose: str, index: int) -> Stream:
        """Return a stream that is independent of those for any other purpose or index.

        Without a seed the key comes from the operating system and is stored nowhere. With one,
        whoever knows the seed can rebuild the stream, and there is no privacy against them.
        """
        if self.seed is None:
            return Stream(os.urandom(32))
        return Stream(hashlib.sha256(f"{self.seed}/{purpose}/{index}".encode()).digest())
