"""A device's own text or Task as a trainer, for whichever model the server describes."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.files import TEXT_SUFFIXES
from fedpriv.data.holdout import user_key
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.store import TokenStore
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.errors import InputError
from fedpriv.nextword.kernel import NativeTrainer, available_builds
from fedpriv.nextword.sequences import UserSequences
from fedpriv.runs.tasks.text.lstm_shape import read_description
from fedpriv.training.hooks import Hooks
from fedpriv.training.layout import Layout
from fedpriv.training.recipe import Trainer


@dataclass(frozen=True, kw_only=True)
class LocalText:
    """Plain text, all of it this user's, or their rows of a table. It is read for every round."""

    paths: Sequence[Path]
    options: ReadOptions
    user: str | None
    cache: Path

    def check(self) -> None:
        """Refuse text that cannot be read."""
        self._read(Vocabulary([]))

    def sizes(self, description: str) -> list[int]:
        """Return the lengths of the described model's tensors."""
        return read_description(description)[0].layout.sizes

    def __call__(self, description: str, hooks: Hooks) -> Trainer:
        shape, model = read_description(description)
        store, own = self._read(Vocabulary(model["words"], model["language"]))
        if store.lengths()[own[0]] < model["least"]:
            raise InputError(f"This run needs at least {model['least']:,} words of a user.")
        users = UserSequences(store, own, model["most"], shape.unroll)
        if not hooks.names and (builds := available_builds()):
            return NativeTrainer(users, shape, builds[0])
        from fedpriv.nextword.task import LstmTask  # which needs torch

        task = LstmTask(shape, "pytorch", users, None)
        return task.trainer_with(hooks, task.model(), "pytorch")

    def _read(self, vocabulary: Vocabulary) -> tuple[TokenStore, NDArray[np.intp]]:
        options = self.options
        if options.format is None and all(map(_is_plain, self.paths)):
            options = replace(options, format="text")
        plain = options.format == "text"
        if plain and self.user is not None:
            raise InputError("`user` picks rows of a table. As plain text, give only their files.")
        self.cache.mkdir(exist_ok=True)
        store = prepare(self.paths, replace(options, one_user=plain), vocabulary, cache=self.cache)
        for stale in self.cache.iterdir():
            if stale.stem != store.folder.name:  # text that has been deleted must not linger
                shutil.rmtree(stale, ignore_errors=True)
                stale.unlink(missing_ok=True)
        own = np.arange(len(store))
        if self.user is not None:
            own = np.flatnonzero(store.keys == np.uint64(user_key(self.user)))
        if len(own) != 1:
            found = f"has {len(own):,} authors" if len(own) else f"has no row by {self.user!r}"
            raise InputError(f"The data {found}; name this device's own with `user`.")
        return store, own


class LocalTask:
    """A Task that holds this device's one user. It ignores the server's description."""

    def __init__(self, reference: str) -> None:
        from fedpriv.runs.tasks.own_task import load_task
        from fedpriv.training.parameters import check_model, to_arrays

        task = load_task(reference)
        if (users := len(task.data)) != 1:
            raise InputError(f"`task` has {users} users; on a device it holds just its own.")
        self._task, self._model = task, check_model(task.model())
        self._layout = Layout.of(to_arrays(self._model))

    def sizes(self, description: str) -> list[int]:
        """Return the lengths of its own model's tensors."""
        return self._layout.sizes

    def __call__(self, description: str, hooks: Hooks) -> Trainer:
        return self._task.trainer_with(hooks, self._model)


def _is_plain(path: Path) -> bool:
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.suffix.lower() in TEXT_SUFFIXES for file in files)
