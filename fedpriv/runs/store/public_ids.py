"""Keeping each user on one side, also across the runs that build on each other.

A folder whose model has seen public users lists the hashes of their ids and of their files.
Nothing of the kind is ever stored of private users.
"""

import io
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.holdout import user_key
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.run_store import RunStore, Status

Keys = NDArray[np.uint64]
NO_KEYS: Keys = np.empty(0, np.uint64)


def id_keys(users: object) -> Keys:
    """Return the keys of a task's users, as text's and a roster's are made; a list has none."""
    from fedpriv.training.users import normal_id  # which loads torch

    ids = users if isinstance(users, Mapping) else ()
    spellings = ({str(name), normal_id(name) or str(name)} for name in ids)
    return np.array([user_key(text) for own in spellings for text in sorted(own)], np.uint64)


def require_apart(private: Keys, public: Keys) -> None:
    """Refuse a user who is on both sides."""
    if np.isin(private, public).any():
        raise InputError(
            "A user is in both the public and the private data, so no ε would protect them. Keep "
            "each user on one side, or rename ids that only look alike. To make a share of one "
            "corpus public, give `public_users`."
        )


def stored_keys(folder: RunFolder, caveats: Collection[str]) -> Keys:
    """Return the public users behind a folder that has these caveats."""
    if "public" not in caveats:
        return NO_KEYS
    try:
        keys: Keys = np.load(folder.public_users, allow_pickle=False)
        if keys.dtype == np.uint64 and keys.ndim == 1:
            return keys
    except (OSError, ValueError, EOFError, AttributeError):
        pass
    raise InputError(
        f"{folder.public_users} is missing or damaged, so it is unknown who was public; restore it "
        "from a copy."
    )


def store_keys(folder: RunFolder | None, caveats: Collection[str], keys: Keys) -> None:
    """Write what `stored_keys` reads."""
    if folder is not None and "public" in caveats:
        np.save(content := io.BytesIO(), keys)
        replace_file(folder.public_users, content.getvalue())


def known_public(run: RunStore) -> tuple[Keys, set[str]]:
    """Return the public users that a run's model has met so far, and its caveats."""
    if run.folder is not None and run.status is not Status.NEW:
        return stored_keys(run.folder, run.manifest.caveats), set(run.manifest.caveats)
    init = run.settings.start.init
    earlier = [] if init is None else [RunFolder(init)]
    if run.folder is not None and (phase := RunFolder(run.folder.public_phase)).manifest.exists():
        earlier.append(phase)
    keys, caveats = NO_KEYS, set(run.manifest.caveats)
    for folder in earlier:
        own = folder.read_manifest().caveats
        keys, caveats = np.union1d(keys, stored_keys(folder, own)), caveats.union(own)
    return keys, caveats
