"""The files of a device's one user. They are read anew for every round."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.files import TEXT_SUFFIXES
from fedpriv.data.holdout import user_key
from fedpriv.data.images.pixels import ImageSize
from fedpriv.data.images.store import ImageStore, prepare_images
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.store import MappedStore, TokenStore
from fedpriv.data.vocabulary import Encoder
from fedpriv.errors import InputError


@dataclass(frozen=True, kw_only=True)
class OwnData:
    """Plain text or a table, all of it this user's, or their rows of a table."""

    paths: Sequence[Path]
    options: ReadOptions
    user: str | None
    cache: Path

    def text(
        self, encoder: Encoder, *, running: bool = False
    ) -> tuple[TokenStore, NDArray[np.intp]]:
        """Return the text's store, and this user's place in it."""
        options = replace(self.options, running_text=running)
        if options.format is None and all(map(_is_plain, self.paths)):
            options = replace(options, format="text")
        plain = options.format == "text"
        if plain and self.user is not None:
            raise InputError("`user` picks rows of a table. As plain text, give only their files.")
        self.cache.mkdir(exist_ok=True)
        store = prepare(self.paths, replace(options, one_user=plain), encoder, cache=self.cache)
        self._forget_others(store)
        return store, self.find_user(store.keys)

    def images(self, size: ImageSize) -> ImageStore:
        """Return the store of the images, which need no user column if they are all this user's."""
        self.cache.mkdir(exist_ok=True)
        options = replace(self.options, public=self.user is None)
        store = prepare_images(self.paths, options, size, cache=self.cache)
        self._forget_others(store)
        return store

    def find_user(self, keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Return the one place of this device's user among the authors of the data."""
        own = np.arange(len(keys))
        if self.user is not None:
            own = np.flatnonzero(keys == np.uint64(user_key(self.user)))
        if len(own) != 1:
            found = f"has {len(own):,} authors" if len(own) else f"has no row by {self.user!r}"
            raise InputError(f"The data {found}; name this device's own with `user`.")
        return own

    def _forget_others(self, store: MappedStore) -> None:
        for stale in self.cache.iterdir():
            if stale.stem != store.folder.name:  # data that have been deleted must not linger
                shutil.rmtree(stale, ignore_errors=True)
                stale.unlink(missing_ok=True)


def _is_plain(path: Path) -> bool:
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.suffix.lower() in TEXT_SUFFIXES for file in files)
