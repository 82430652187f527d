"""Which users train and which are held out for evaluation."""

import hashlib
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class KeyedUsers(Protocol):
    """Users of any kind of data."""

    @property
    def keys(self) -> NDArray[np.uint64]:
        """The hashes of their ids."""

    def lengths(self) -> NDArray[np.int64]:
        """Return each user's number of words or examples."""


def user_key(user: str) -> int:
    """Return a fixed 64-bit hash of a user id."""
    return int.from_bytes(hashlib.sha256(user.encode(errors="surrogatepass")).digest()[:8])


def is_public(store: KeyedUsers, share: float) -> NDArray[np.bool_]:
    """Return a mask of the `share` of users with the highest keys, who are treated as public."""
    return ~store.keys < np.uint64(int(share * 2**64))


def split_users(
    store: KeyedUsers,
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
