"""Which users train and which are held out for evaluation."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.store import TokenStore


def user_key(user: str) -> int:
    """Return a fixed 64-bit hash of a user id."""
    return int.from_bytes(hashlib.sha256(user.encode(errors="surrogatepass")).digest()[:8])


def is_public(store: TokenStore, share: float) -> NDArray[np.bool_]:
    """Return a mask of the `share` of users with the highest keys, who are treated as public."""
    return ~store.keys < np.uint64(int(share * 2**64))


def split_users(
    store: TokenStore,
    held_out: float,
    min_tokens: int,
    validation: float = 0.0,
    public: float = 0.0,
) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """Return the training, held-out and validation users, without public or too small ones.

    Each user's group follows from their own id, so every run holds out the same people, and
    adding a user moves nobody else.
    """
    eligible = (store.lengths() >= min_tokens) & ~is_public(store, public)
    is_held_out = store.keys < np.uint64(int(held_out * 2**64))
    trains = store.keys >= np.uint64(int((held_out + validation) * 2**64))
    return (
        np.flatnonzero(eligible & trains),
        np.flatnonzero(eligible & is_held_out),
        np.flatnonzero(eligible & ~trains & ~is_held_out),
    )
